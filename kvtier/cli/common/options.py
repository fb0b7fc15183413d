"""What all commands share: the command group, --json, and the option types for paths and quantities."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import pydantic

from kvtier.errors import KVTierError
from kvtier.settings import problems
from kvtier.settings.paths import parse_path
from kvtier.settings.quoting import quoted, shortened

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def echo_result(as_json: bool, result: dict[str, Any], text: str) -> None:
    """Print `result` if --json was given, and otherwise `text`, which says the same for a person."""
    click.echo(json.dumps(result, indent=2) if as_json else text)


class CommandGroup(click.Group):
    """A group of commands that reports a user's mistake in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KVTierError as error:
            raise click.ClickException(str(error)) from None
        except pydantic.ValidationError as error:
            raise click.ClickException(problems(error)) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List each command with its whole first sentence, which click would cut at the end of the line."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, self.commands[name].get_short_help_str(999)) for name in sorted(self.commands)])


class PathOption(click.Path):
    """An option type for paths, which are expanded and validated as those in the settings are.

    That keeps a command from creating files in a place that the user did not mean.
    """

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(parse_path(value, f"a {self.name}"), param, ctx)
        except ValueError as error:
            self.fail(f"it {error}.", param, ctx)


@dataclass(eq=False)
class Quantity(click.ParamType):  # type: ignore[type-arg]  # older versions of click take no type argument
    """An option type for a value with a unit and a range, such as a size or a time."""

    name: str
    parse: Callable[[str], Any]
    fits: Callable[[Any], bool]
    bound: str
    """The range that `fits` accepts, in words, for the error message."""
    format: Callable[[Any], str] = str
    """Formats a default as a user would type it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = self.parse(value)
        except ValueError as error:
            self.fail(f"{shortened(str(error))}.", param, ctx)
        if not self.fits(parsed):
            self.fail(f"{quoted(value)} must be {self.bound}.", param, ctx)
        return parsed
