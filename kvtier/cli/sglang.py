"""`kvtier sglang-flags`."""

import json
import shlex
from pathlib import Path

import click

from kvtier.cli.options import PathOption, json_option
from kvtier.integrations.sglang.config import flags


@click.command("sglang-flags")
@click.argument("settings", type=PathOption())
@json_option
def sglang_flags(settings: Path, as_json: bool) -> None:
    """Print the flags that make kvtier, with this SETTINGS file, SGLang's storage backend."""
    found = flags(settings)
    click.echo(json.dumps({"flags": found}, indent=2) if as_json else shlex.join(found))
