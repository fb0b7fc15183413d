"""The options and the progress bar of the commands that replay a trace: simulate, plan and wear."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click

from kvtier.cli.common.options import PathOption
from kvtier.errors import KVTierError
from kvtier.tools.sim.replay import Progress
from kvtier.tools.sizing.config import from_config
from kvtier.tools.sizing.model import DEFAULT_DTYPE, default_model, from_dimensions
from kvtier.tools.traces.generators import GENERATORS
from kvtier.tools.traces.reader import load

TRACE_HELP = (
    "TRACE is a file in the format of Mooncake, Qwen-Bailian or kv-cache-tester, or of token ids, plain or gzipped, "
    "or one that a cache has recorded; "
    "- reads standard input. "
    f"For made-up traffic, it is one of {', '.join(f'generated:{name}' for name in GENERATORS)}."
)

_COUNT = click.IntRange(1, 1 << 20)


def takes_trace(command: Callable[..., None]) -> Callable[..., None]:
    """Add the TRACE argument and its options to a command, which receives the loaded `trace`."""

    @click.argument("source", metavar="TRACE")
    @click.option(
        "--block-tokens",
        type=click.IntRange(1, 1 << 20),
        help="The tokens that an id stands for.  [default: Mooncake 512, Qwen-Bailian 16, token ids and generated "
        "256, or what the trace says]",
    )
    @click.option("--requests", type=click.IntRange(1), help="How many to generate, or to keep of the earliest.")
    @click.option("--seed", default=0, show_default=True, help="For generated traffic.")
    @wraps(command)
    def run(source: str, block_tokens: int | None, requests: int | None, seed: int, **options: Any) -> None:
        with suppress(MemoryError):
            return command(trace=load(source, block_tokens=block_tokens, requests=requests, seed=seed), **options)
        raise KVTierError("There is not enough memory for this trace. Take fewer with --requests.")

    return run


@contextmanager
def progress(requests: int, label: str) -> Iterator[Progress]:
    """Show a progress bar on standard error, if that is a terminal."""
    bar: Any
    with click.progressbar(length=requests, label=label, file=sys.stderr) as bar:
        yield bar.update


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Add --model and the dimensions that can replace it to a command, which receives the `model`."""

    @click.option(
        "--model",
        "config",
        metavar="CONFIG",
        type=PathOption(),
        help="A Hugging Face config.json, its folder, or a file of parts.  [default: Llama-3-8B's dimensions]",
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
        if not model.bytes_per_token:
            raise KVTierError(f"{model}. A replay needs a model with rows.")
        command(model=model, **options)

    return run
