"""Turns a trace into enough traffic to bring a drive to its steady state.

When the trace runs out, it is replayed again under new keys, so that no pass hits the blocks of an earlier one.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from kvtier.errors import KVTierError
from kvtier.keys import Chain
from kvtier.tools.sizing.blocks import ReplicaLayout
from kvtier.tools.traces.trace import Trace, keys_of

_WARM_UP_OVERWRITES = 3
_QUICK_REQUESTS, _QUICK_USES, _QUICK_BLOCKS = 17_000, 4_000_000, 250_000
_MAX_REQUESTS, _MAX_BLOCKS = 20_000_000, 100_000_000


class WearRequest(NamedTuple):
    """One request of the looped trace. `prompt_id` numbers its conversation."""

    prompt: Chain
    answered: Chain | None
    """The prompt followed by its decode blocks, or None if there are no decode blocks."""
    prompt_id: int


class LoopedTrace:
    """A trace, repeated as often as the drive's size calls for.

    The first `warm_up` requests overwrite the drive three times. The `passes` whole passes after them are measured.
    """

    def __init__(self, trace: Trace, drive_blocks: int) -> None:
        if not trace.unique_blocks:
            raise KVTierError(
                f"No request of {trace.name} fills a block of {trace.block_tokens} tokens, so nothing would be written."
            )
        whole_passes, rest = divmod(_WARM_UP_OVERWRITES * drive_blocks, trace.unique_blocks)
        new_so_far = np.cumsum(trace.lengths - trace.reusable())
        self.warm_up = whole_passes * len(trace) + (int(np.searchsorted(new_so_far, rest)) + 1 if rest else 0)
        self.passes = whole_passes + bool(rest)
        self._trace, self._prompt_ids = trace, conversations(trace)
        self._prompt_blocks = np.minimum(trace.lengths, trace.input_tokens // trace.block_tokens)
        self.is_recorded = bool((trace.lengths > self._prompt_blocks).any())
        """Whether the trace has real decode blocks."""
        tokens = (trace.input_tokens % trace.block_tokens + trace.output_tokens) * (not self.is_recorded)
        self._decode_blocks = np.minimum(tokens // trace.block_tokens, drive_blocks)
        self._pass_blocks = trace.unique_blocks + int(self._decode_blocks.sum())
        if (blocks := 2 * self.passes * self._pass_blocks) > _MAX_BLOCKS or len(self) > _MAX_REQUESTS:
            raise KVTierError(
                f"Writing this drive over takes {len(self):,} requests and {blocks:,} blocks "
                f"of {trace.name}, which is too much to replay. Choose a smaller --drive, and scale its life up."
            )

    def __len__(self) -> int:
        return self.warm_up + self.passes * len(self._trace)

    def requests(self, *, decode: bool) -> Iterator[WearRequest]:
        return islice((request for pass_number in count() for request in self._pass(pass_number, decode)), len(self))

    def _pass(self, pass_number: int, decode: bool) -> Iterator[WearRequest]:
        """Yield one pass over the trace.

        Only a kvtier recording has real decode blocks, which later prompts can hit. For other traces, decode blocks are
        made up from the output lengths, and are never hit.
        """
        trace, first = self._trace, np.uint32(pass_number * self._pass_blocks)
        unused = int(first) + trace.unique_blocks + 1
        for number, (blocks, made_up) in enumerate(zip(trace.requests(), self._decode_blocks.tolist(), strict=True)):
            keys = keys_of(blocks + first)
            prompt = keys[: self._prompt_blocks[number]]
            if decode and made_up:
                keys += keys_of(np.arange(unused, unused + made_up, dtype=np.uint32))
                unused += made_up
            answered = Chain(keys, b"", b"") if decode and len(keys) > len(prompt) else None
            yield WearRequest(Chain(prompt, b"", b""), answered, self._prompt_ids[number])


def distinct_bytes(trace: Trace, layout: ReplicaLayout) -> int:
    """Return the size of a trace's distinct blocks: its rows, and the new blocks of each prompt's checkpoint."""
    new_chunks = (trace.lengths - trace.reusable()).tolist()
    return trace.unique_blocks * layout.chunk_bytes + sum(map(layout.checkpoint_bytes, new_chunks))


def truncated(trace: Trace) -> Trace:
    """Return as much of the start of a trace as can be replayed in a few seconds."""
    by_uses = np.searchsorted(trace.starts[1:], _QUICK_USES, "right")
    by_blocks = np.searchsorted(np.cumsum(trace.lengths - trace.reusable()), _QUICK_BLOCKS, "right")
    kept = max(min(len(trace), _QUICK_REQUESTS, int(by_uses), int(by_blocks)), 1)
    return replace(
        trace,
        arrival_s=trace.arrival_s[:kept],
        input_tokens=trace.input_tokens[:kept],
        output_tokens=trace.output_tokens[:kept],
        starts=trace.starts[: kept + 1],
        blocks=trace.blocks[: trace.starts[kept]],
    )


def conversations(trace: Trace) -> list[int]:
    """Return a conversation number for each request.

    A request continues the conversation of the request that wrote its last reused block, provided that it reuses more
    than half of that request. A shorter match is taken for a prefix that many share, such as a system prompt.
    """
    lengths, known = trace.lengths, trace.reusable()
    writers = np.repeat(np.arange(len(trace)), lengths - known)  # each block's first writer, by number - 1
    found: list[int] = []
    begun = count()
    for start, reused in zip(trace.starts.tolist(), known.tolist(), strict=False):
        writer = writers[trace.blocks[start + reused - 1] - 1] if reused else None
        found.append(found[writer] if writer is not None and 2 * reused > lengths[writer] else next(begun))
    return found
