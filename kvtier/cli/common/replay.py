"""The options and the progress bar of the commands that replay a trace: simulate, plan and wear."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import click

from kvtier.cli.common.options import Quantity
from kvtier.errors import KVTierError
from kvtier.tools.plan.traffic import in_chunks
from kvtier.tools.sim.replay import Progress
from kvtier.tools.sizing.blocks import MAX_PACKING_RATIO
from kvtier.tools.sizing.model import ModelSize
from kvtier.tools.traces.generators import GENERATORS
from kvtier.tools.traces.reader import load
from kvtier.tools.traces.trace import Trace

TRACE_HELP = (
    "TRACE is a file in the format of Mooncake, Qwen-Bailian or kv-cache-tester, or of token ids, plain or gzipped, "
    "or one that a cache has recorded; "
    "- reads standard input. "
    f"For made-up traffic, it is one of {', '.join(f'generated:{name}' for name in GENERATORS)}."
)

chunk_option = click.option(
    "--chunk-tokens",
    type=click.IntRange(1, 1 << 20),
    metavar="N",
    help="The cache's chunk, a multiple of the trace's block.  [default: one block, or the least that suits the model]",
)


def _packing_ratio(text: str) -> float:
    try:
        return 1.0 if str(text).lower() == "off" else float(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither a ratio, such as 1.39, nor off") from None


PACKING = Quantity(
    "ratio", _packing_ratio, lambda ratio: 1 <= ratio <= MAX_PACKING_RATIO, f"off, or from 1 to {MAX_PACKING_RATIO}"
)


def in_cache_chunks(trace: Trace, model: ModelSize, chunk_tokens: int | None) -> Trace:
    """Return the trace in chunks of this size, or by default in the smallest that hold whole rows of each part."""
    chunk_tokens = chunk_tokens or math.lcm(trace.block_tokens, *(part.every for part in model.parts))
    return trace if chunk_tokens == trace.block_tokens else in_chunks(trace, chunk_tokens)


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
