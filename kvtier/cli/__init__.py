"""The `kvtier` command. Optional packages, such as torch, are imported only by the commands that use them."""

import importlib.util
import logging
import shlex
from pathlib import Path

import click

from kvtier.cli.common.options import CommandGroup, PathOption, echo_result, json_option
from kvtier.cli.doctor.command import doctor
from kvtier.cli.gate import gate
from kvtier.cli.plan import plan
from kvtier.cli.simulate import simulate
from kvtier.cli.store.command import store
from kvtier.cli.wear import wear
from kvtier.errors import KVTierError
from kvtier.integrations.sglang import config as sglang_config
from kvtier.integrations.vllm import config as vllm_config

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="kvtier")
def main() -> None:
    """An LLM's KV cache in GPU memory, pinned host RAM and NVMe flash."""
    logging.basicConfig(format="%(name)s: %(message)s")


main.add_command(doctor)
main.add_command(gate)
main.add_command(plan)
main.add_command(simulate)
main.add_command(store)
main.add_command(wear)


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
    echo_result(as_json, result, describe(result))
    if not result["identical"]:
        raise SystemExit(1)


@main.command("sglang-flags")
@click.argument("settings", type=PathOption())
@json_option
def sglang_flags(settings: Path, as_json: bool) -> None:
    """Print the flags that make kvtier, with this SETTINGS file, SGLang's storage backend."""
    found = sglang_config.flags(settings)
    echo_result(as_json, {"flags": found}, shlex.join(found))


@main.command("vllm-flags")
@click.argument("settings", type=PathOption())
@json_option
def vllm_flags(settings: Path, as_json: bool) -> None:
    """Print the flags that put kvtier, with this SETTINGS file, under vLLM's offloading."""
    found = vllm_config.flags(settings)
    echo_result(as_json, {"flags": found}, shlex.join(found))
