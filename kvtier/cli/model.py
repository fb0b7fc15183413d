"""The options that say which model's KV a trace stands for."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from kvtier.cli.options import PathOption
from kvtier.tools.sim.model import DEFAULT_DTYPE, default_model, from_config, from_dimensions

_COUNT = click.IntRange(1, 1 << 20)


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Add --model and the dimensions that can stand for it. The command gets a `model`."""

    @click.option(
        "--model",
        "config",
        metavar="CONFIG",
        type=PathOption(),
        help="A Hugging Face config.json, or its folder.  [default: Llama-3-8B's dimensions]",
    )
    @click.option("--layers", type=_COUNT, metavar="N", help="In place of --model, with --kv-heads and --head-dim.")
    @click.option("--kv-heads", type=_COUNT, metavar="N", help="The whole model's, not one rank's.")
    @click.option("--head-dim", type=_COUNT, metavar="N", help="The width of one head.")
    @click.option("--latent-dim", type=_COUNT, metavar="N", help="For MLA, in place of heads: with the rotary part.")
    @click.option("--dtype", help=f"The KV's, such as fp8_e4m3.  [default: the config's, or {DEFAULT_DTYPE}]")
    @wraps(command)
    def run(config: Path | None, dtype: str | None, **options: Any) -> None:
        sizes = {name: options.pop(name) for name in ("layers", "kv_heads", "head_dim", "latent_dim")}
        if not any(sizes.values()):
            model = from_config(config, dtype) if config else default_model(dtype)
        elif config:
            raise click.UsageError("Give --model or the model's dimensions, not both.")
        else:
            model = from_dimensions("The given model", **sizes, dtype=dtype)
        command(model=model, **options)

    return run
