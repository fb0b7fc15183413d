"""Loads a `Trace` from a file, standard input or a generator.

A trace over `MAX_REQUESTS` or `MAX_BLOCKS` is refused while it is being read, before it can use up the memory.
"""

import heapq
import logging
import os
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from kvtier.columns import Numbers
from kvtier.errors import KVTierError
from kvtier.settings.quoting import shortened
from kvtier.tools.traces.fields import MAX_TOKENS
from kvtier.tools.traces.formats import RequestParser
from kvtier.tools.traces.generators import GENERATORS, generate
from kvtier.tools.traces.ids import Ids
from kvtier.tools.traces.records import JsonObjects
from kvtier.tools.traces.trace import Trace, TraceBuilder

MAX_REQUESTS, MAX_BLOCKS = 10_000_000, 50_000_000

# A small hand-written trace may fit another block size by chance. So the given size is refused only if the other
# fits at this many different lengths, or if some request has this many ids too many.
_SURE_LENGTHS, _SURE_SURPLUS_IDS, _MIN_FITTING_SHARE = 8, 16, 0.9

log = logging.getLogger("kvtier")

_GENERATED = "generated:"
_GENERATED_BLOCK_TOKENS = 256
_SAMPLE_REQUESTS = 200


class _TrimmedRequest(NamedTuple):
    """A request whose `chain` has only the ids of whole blocks. `id_count` is how many ids the file gave."""

    arrival_s: float
    input_tokens: int
    output_tokens: int
    id_count: int
    chain: Ids


def load(
    source: str | os.PathLike[str], *, block_tokens: int | None = None, requests: int | None = None, seed: int = 0
) -> Trace:
    """Load `source`: a file, `-` for standard input, or `generated:NAME`."""
    for option, value in ("block_tokens", block_tokens), ("requests", requests):
        if value is not None and value < 1:
            raise KVTierError(f"{option} must be 1 or more, not {value}.")
    path = os.fspath(source)
    name = "standard input" if path == "-" else shortened(os.fsencode(path).decode(errors="replace"))
    if name.startswith(_GENERATED):
        return _generated(name.removeprefix(_GENERATED), block_tokens or _GENERATED_BLOCK_TOKENS, requests, seed)
    try:
        with open(0 if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-") as file:
            return read(file, name, block_tokens, requests)
    except IsADirectoryError as error:
        advice = "To read the files in it as one trace, pipe them in with `cat`, and name the trace -."
        raise KVTierError(f"Cannot read the trace {name}: {error.strerror}. {advice}") from None
    except OSError as error:
        advice = f" For made-up traffic, write {_GENERATED}{name}." if name in GENERATORS else ""
        raise KVTierError(f"Cannot read the trace {name}: {error.strerror}.{advice}") from None


def read(file: IO[bytes], name: str, block_tokens: int | None, requests: int | None) -> Trace:
    """Read a trace from an open file. If `requests` is given, keep only that many of the earliest."""
    source, builder = RequestParser(JsonObjects(file, name), block_tokens, partial(check_size, name)), TraceBuilder()
    kept = _earliest(name, _trimmed(source), requests) if requests else _trimmed(source)
    counts, blocks = array("q"), 0
    for arrival_s, input_tokens, output_tokens, id_count, chain in kept:
        counts.extend((input_tokens, id_count))
        check_size(name, len(builder) + 1, blocks := blocks + len(chain))
        builder.add(arrival_s, input_tokens, output_tokens, chain)
    if not builder:
        raise KVTierError(f"{name} has no requests.")
    tokens, id_counts = np.array(counts).reshape(-1, 2).T
    if not source.has_token_ids:
        _check_block_size(name, source.block_tokens, tokens[id_counts > 0], id_counts[id_counts > 0])
    for note in source.notes:
        log.warning("%s: %s", name, note)
    return _without_repeated_answers(builder.build(os.path.basename(name), source.block_tokens))


def check_size(name: str, requests: int, blocks: int) -> None:
    if requests > MAX_REQUESTS or blocks > MAX_BLOCKS:
        raise KVTierError(
            f"{name} is over the limit of {MAX_REQUESTS:,} requests and {MAX_BLOCKS:,} blocks in all. "
            "Take fewer with --requests."
        )


def _trimmed(source: RequestParser) -> Iterator[_TrimmedRequest]:
    for arrival_s, input_tokens, output_tokens, ids, output_ids in source:
        whole = input_tokens // source.block_tokens
        chain = ids[:whole] + output_ids if len(ids) >= whole else ids
        yield _TrimmedRequest(arrival_s, input_tokens, output_tokens, len(ids), chain)


def _earliest(name: str, requests: Iterable[_TrimmedRequest], count: int) -> list[_TrimmedRequest]:
    """Return the `count` earliest requests in order. The size limits also apply to those that are held on the way."""
    latest_first: list[tuple[float, int, _TrimmedRequest]] = []
    blocks = 0
    for number, request in enumerate(requests):
        heapq.heappush(latest_first, (-request.arrival_s, -number, request))
        blocks += len(request.chain)
        if len(latest_first) > count:
            blocks -= len(heapq.heappop(latest_first)[-1].chain)
        check_size(name, len(latest_first), blocks)
    return [request for *_, request in sorted(latest_first, reverse=True)]


def _check_block_size(name: str, block_tokens: int, tokens: Numbers, ids: Numbers) -> None:
    """Warn if most requests do not have one id for each `block_tokens`. Raise if another size clearly fits."""

    def fitting(size: int) -> int:
        return int(np.count_nonzero((tokens // size <= ids) & (ids <= -(-tokens // size))))

    if 2 * fitting(block_tokens) >= len(ids):
        return
    mean = max(int(tokens.sum() // ids.sum()), 1)
    roundest_first = (((mean >> bits) + up) << bits for bits in reversed(range(mean.bit_length())) for up in (0, 1))
    better = max(roundest_first, key=fitting)
    found = f"In {name}, most requests do not have one id for each {block_tokens} tokens."
    if fitting(better) >= _MIN_FITTING_SHARE * len(ids):
        found += f" They fit --block-tokens {better}."
        if len(np.unique(ids)) >= _SURE_LENGTHS or (ids - tokens // block_tokens).max() >= _SURE_SURPLUS_IDS:
            raise KVTierError(found)
    log.warning("%s Ids beyond input_length are left out, and tokens without an id never hit.", found)


def _without_repeated_answers(trace: Trace) -> Trace:
    """Drop a request's decode blocks if an earlier request had the same ones.

    In a recording, a request's decode blocks follow its prompt's, so that later turns can hit them. A request that
    repeats an earlier prompt and answer would otherwise count hits on tokens that it has yet to generate.
    """
    prompts = trace.input_tokens // trace.block_tokens
    if not (repeated := trace.reusable() > prompts).any():
        return trace
    builder, stops = TraceBuilder(), trace.starts[:-1] + np.where(repeated, prompts, trace.lengths)
    for at, (start, stop) in enumerate(zip(trace.starts, stops, strict=False)):
        ids = trace.blocks[start:stop].tolist()
        builder.add(trace.arrival_s[at], trace.input_tokens[at], trace.output_tokens[at], ids)
    return builder.build(trace.name, trace.block_tokens)


def _generated(name: str, block_tokens: int, requests: int | None, seed: int) -> Trace:
    if name not in GENERATORS:
        raise KVTierError(f"There is no generator named {name!r}. There are {', '.join(GENERATORS)}.")
    requests = requests or GENERATORS[name][1]
    sample = generate(name, block_tokens=MAX_TOKENS, requests=_SAMPLE_REQUESTS, seed=seed)
    check_size(f"{_GENERATED}{name}", requests, requests * int(sample.input_tokens.mean()) // block_tokens)
    return generate(name, block_tokens=block_tokens, requests=requests, seed=seed)
