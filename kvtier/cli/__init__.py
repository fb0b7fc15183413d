"""The `kvtier` command."""

import importlib.util
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import pydantic

from kvtier.cli.doctor.command import examine
from kvtier.cli.doctor.key import printable
from kvtier.cli.gate import gate
from kvtier.cli.options import Listing, PathOption, json_option
from kvtier.cli.plan import plan
from kvtier.cli.sglang import sglang_flags
from kvtier.cli.simulate import simulate
from kvtier.cli.store.command import store
from kvtier.cli.wear import wear
from kvtier.engine.footprint import Footprint
from kvtier.errors import KVTierError
from kvtier.settings import Settings, problems

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Commands(Listing):
    """Shows misuse as a line that names the cause, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KVTierError as error:
            raise click.ClickException(str(error)) from None
        except pydantic.ValidationError as error:
            raise click.ClickException(problems(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvtier")
def main() -> None:
    """An LLM's KV cache in GPU memory, pinned host RAM and NVMe flash."""
    logging.basicConfig(format="%(name)s: %(message)s")


main.add_command(gate)
main.add_command(plan)
main.add_command(simulate)
main.add_command(store)
main.add_command(wear)
main.add_command(sglang_flags)


@main.command()
@click.option("--model", default=DEMO_MODEL, show_default=True, help="A name on the Hugging Face hub, or a folder.")
@click.option("--tokens", type=click.IntRange(256, 131072), default=2048, show_default=True, help="Document length.")
@click.option(
    "--dir",
    "directory",
    type=PathOption(exists=True, file_okay=False, writable=True),
    help="Where to make the demo's store, which is removed afterwards.",
)
@json_option
def demo(model: str, tokens: int, directory: Path | None, as_json: bool) -> None:
    """Answer questions about a long document by recompute, then from each tier."""
    if importlib.util.find_spec("transformers") is None:
        raise KVTierError("The demo needs transformers. Install kvtier with its extra: kvtier[transformers].")
    click.echo(f"Loading {model} ...", err=True)
    from kvtier.cli.demo.command import describe, run

    result = run(model, tokens, directory, lambda line: click.echo(line, err=True))
    click.echo(json.dumps(result, indent=2) if as_json else describe(result))
    if not result["identical"]:
        raise SystemExit(1)


@main.command()
@click.option("--settings", "path", type=PathOption(), help="A TOML, YAML or JSON settings file.")
@click.option("--processes", type=click.IntRange(1), help="How many will run on this host.  [default: worker.count]")
@json_option
def doctor(path: Path | None, processes: int | None, as_json: bool) -> None:
    """Say what this host and these settings will really get, and what to change.

    Exits with 1 if a cache with these settings would not open or not fit.
    """
    settings = Settings.from_file(path) if path else Settings()
    footprint = Footprint.of(settings, processes)
    checks = examine(settings, footprint)
    sound = all(check.status != "fail" for check in checks)
    if as_json:
        report = {"ok": sound, "checks": [asdict(check) for check in checks], "memory": asdict(footprint)}
        click.echo(json.dumps(report | {"settings": printable(settings)}, indent=2))
    else:
        for check in checks:
            status = click.style(f"{check.status:4}", fg={"ok": "green", "warn": "yellow"}.get(check.status, "red"))
            click.echo(f"{status}  {check.name:10}  {check.found}")
            if check.fix:
                click.echo(f"{'':18}Fix: {check.fix}")
    if not sound:
        raise SystemExit(1)
