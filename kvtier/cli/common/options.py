"""What several commands share: options, the types of paths and quantities, and their list in the help."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvtier.settings.paths import parse_path
from kvtier.settings.quoting import quoted, shortened

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class CommandGroup(click.Group):
    """Gives each command's first sentence whole, where click would cut it at the end of the line."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, self.commands[name].get_short_help_str(999)) for name in sorted(self.commands)])


class PathOption(click.Path):
    """A path that is read as the settings' paths are, so that nothing is made in a place that was not meant."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(parse_path(value, f"a {self.name}"), param, ctx)
        except ValueError as error:
            self.fail(f"it {error}.", param, ctx)


class Quantity(click.ParamType):  # type: ignore[type-arg]  # older versions of click take no type argument
    """`bound` says in words what `fits`. `format` writes a default as a user would."""

    def __init__(
        self,
        name: str,
        parse: Callable[[str], Any],
        fits: Callable[[Any], bool],
        bound: str,
        format: Callable[[Any], str] = str,
    ) -> None:
        self.name, self.format, self._parse, self._fits, self._bound = name, format, parse, fits, bound

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            parsed = self._parse(value)
        except ValueError as error:
            self.fail(f"{shortened(str(error))}.", param, ctx)
        if not self._fits(parsed):
            self.fail(f"{quoted(value)} must be {self._bound}.", param, ctx)
        return parsed
