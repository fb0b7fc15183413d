"""The options that say which model a command sizes."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from kvtier.cli.common.options import PathOption
from kvtier.tools.sizing.config import from_config
from kvtier.tools.sizing.model import DEFAULT_DTYPE, default_model, from_dimensions

_COUNT = click.IntRange(1, 1 << 20)


def takes_model(command: Callable[..., None], *, optional: bool = False) -> Callable[..., None]:
    """Add --model and the dimensions that can replace it to a command, which receives the `model`.

    If none of them is given, the model is Llama-3-8B, or with `optional` it is None.
    """
    default = "" if optional else "  [default: Llama-3-8B's dimensions]"

    @click.option(
        "--model",
        "config",
        metavar="CONFIG",
        type=PathOption(),
        help=f"A Hugging Face config.json, its folder, or a file of parts.{default}",
    )
    @click.option("--layers", type=_COUNT, metavar="N", help="In place of --model, with --kv-heads and --head-dim.")
    @click.option("--kv-heads", type=_COUNT, metavar="N", help="The whole model's, not one rank's.")
    @click.option("--head-dim", type=_COUNT, metavar="N", help="The width of one head.")
    @click.option("--latent-dim", type=_COUNT, metavar="N", help="For MLA, in place of heads: with the rotary part.")
    @click.option("--dtype", help=f"The KV's, such as fp8_e4m3.  [default: the config's, or {DEFAULT_DTYPE}]")
    @wraps(command)
    def run(config: Path | None, dtype: str | None, **options: Any) -> None:
        sizes = {name: options.pop(name) for name in ("layers", "kv_heads", "head_dim", "latent_dim")}
        if optional and not (config or any(sizes.values())):
            if dtype:
                raise click.UsageError("--dtype needs --model, or the model's dimensions.")
            return command(model=None, **options)
        if not any(sizes.values()):
            model = from_config(config, dtype) if config else default_model(dtype)
        elif config:
            raise click.UsageError("Give --model or the model's dimensions, not both.")
        else:
            model = from_dimensions("The given model", **sizes, dtype=dtype)
        return command(model=model, **options)

    return run
