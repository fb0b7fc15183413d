"""Looking up, storing and loading the rows of vLLM's RAM tier in a `BlockCache`. Nothing here imports vLLM.

A *row* has one chunk of one KV cache group, for all ranks. vLLM's key for it is a block hash and the group's number.
The rows of each full-attention group are stored as a chain. Those of windows and states hang off the first such chain.
All coroutines run on the cache's event loop.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier import BlockCache, Overloaded, Regions
from kvtier.integrations.vllm.adapters import Adapter

GROUP_BYTES = 4
_MAX_LOOKUP_S = 1.0


class Group(NamedTuple):
    """One of vLLM's KV cache groups."""

    tag: bytes
    """The end of its keys."""
    stride: int
    """How many of a request's block hashes there are for each of its chunks."""
    span: int | None
    """How many chunks before a position a hit needs, or None for full attention."""

    @property
    def part(self) -> str | None:
        return None if self.span is None else f"group {int.from_bytes(self.tag)}"


@dataclass(eq=False, slots=True)
class RequestRows:
    """What the cache needs to know of one request."""

    hashes: list[bytes]
    """vLLM's own list of its block hashes, which grows as it decodes."""
    prompt_hashes: int
    """How many of those lie in the prompt."""
    tenant: str | None
    adapter: Adapter | None
    positions: dict[bytes, int] = field(default_factory=dict)
    """The place of each hash in `hashes`, as far as any call has needed it."""
    notes: Callable[[Group, Sequence[int]], list[bytes]] | None = None
    """Makes the notes of the rows that end at these places, if KV events are on."""
    adapter_name: str | None = None
    """What the request calls its adapter, and `kvtier store` too."""


class _Run(NamedTuple):
    """Consecutive chunks of one group, from among the keys of a call."""

    group: Group
    at: slice
    """Where they are in the call."""
    prefix: list[bytes]
    names: list[bytes]
    hashes: list[bytes]


class RowStore:
    """The rows of one engine. A `generation` goes into every name, and changes at a reset."""

    def __init__(self, cache: BlockCache, groups: Sequence[Group], rows: NDArray[np.uint8]) -> None:
        self.cache, self._rows = cache, rows
        self._groups = {group.tag: group for group in sorted(groups, key=lambda group: group.span is not None)}
        self.first_group = next(iter(self._groups.values()))
        """The group off which the windows and states hang. It is one of those itself if there is no full attention."""
        self.padding: dict[Group, Sequence[tuple[int, int]]] = {}
        """The ranges of bytes that a group's rows do not use. A put clears them."""
        self._storing: dict[bytes, asyncio.Future[None]] = {}  # by name, the put that has that row

    def is_held(self, request: RequestRows, block_hash: bytes, generation: bytes) -> bool:
        """Whether the first group's row of this hash is known to be cached. Any thread may ask."""
        adapter = request.adapter.name if request.adapter else b""
        if adapter is None:
            return False
        return bool(
            self.cache.lookup([block_hash + self.first_group.tag + generation + adapter], tenant=request.tenant)
        )

    async def look_up(self, request: RequestRows, generation: bytes) -> dict[bytes, bool]:
        """Return whether each key is cached, for all that a hit on the leading chunks would need."""
        hashes, end, answers = request.hashes[:], await _name_end(request, generation), dict[bytes, bool]()
        for group in self._groups.values():
            own = hashes[group.stride - 1 :: group.stride]
            if group.part is not None:
                answers |= await self._sizes(request, group, own, end)
                continue
            names = self._names(group, own, end)
            held = await self.cache.find(names, tenant=request.tenant, timeout=self._lookup_s)
            answers |= {block_hash + group.tag: at < held for at, block_hash in enumerate(own[: held + 1])}
            del hashes[(held + 1) * group.stride - 1 :]
            if group is self.first_group and len(request.hashes) <= request.prompt_hashes:  # not after a preemption
                self.cache.report_lookup(names, held, tenant=request.tenant)
        return answers

    async def look_up_keys(self, request: RequestRows, keys: Sequence[bytes], generation: bytes) -> dict[bytes, bool]:
        """Return whether each of these keys is cached."""
        end, answers = await _name_end(request, generation), dict[bytes, bool]()
        for group in self._groups.values():
            if own := [key[:-GROUP_BYTES] for key in keys if key.endswith(group.tag)]:
                answers |= await self._sizes(request, group, own, end)
        return answers

    async def put(self, request: RequestRows, keys: Sequence[bytes], rows: NDArray[np.int64], generation: bytes) -> int:
        """Store these rows, and return how many of them are cached now."""
        runs = list(self._runs(request, keys, await _name_end(request, generation)))
        runs.sort(key=lambda run: run.group.span is not None)
        # A chain needs its prefix in place, and that may be another call's.
        earlier = {put for run in runs if run.prefix and (put := self._storing.get(run.prefix[-1]))}
        names = [name for run in runs if run.group.span is None for name in run.names]
        self._storing.update(dict.fromkeys(names, done := asyncio.get_running_loop().create_future()))
        try:
            if earlier:
                await asyncio.wait(earlier)
            return sum([await self._put(request, run, rows[run.at]) for run in runs])
        finally:
            done.set_result(None)
            for name in names:
                if self._storing.get(name) is done:
                    del self._storing[name]

    async def get(
        self, request: RequestRows, keys: Sequence[bytes], rows: NDArray[np.int64], generation: bytes
    ) -> list[bool]:
        """Load into these rows, and return which of them were filled."""
        runs = list(self._runs(request, keys, await _name_end(request, generation)))
        gets = [self._get(request, run, rows[run.at]) for run in runs]
        loaded: list[bool] = []
        for each in await asyncio.gather(*gets, return_exceptions=True):  # all must have let go of their rows
            if isinstance(each, BaseException):
                raise each
            loaded += each
        return loaded

    async def close(self) -> None:
        """Close the cache, and let go of the rows. vLLM cannot unmap them while anything refers to them."""
        await self.cache.close()
        self._rows = np.empty((0, 0), np.uint8)

    @property
    def longest_get_s(self) -> float:
        """How long a get takes at most, with its wait for a slot, unless the drive hangs."""
        timeout_s, long = self.cache.settings.transfer.timeout, self.cache.settings.long_context
        return timeout_s + ((long.timeout or timeout_s) if long.slots else 0)

    @property
    def _lookup_s(self) -> float:
        return min(self.cache.settings.transfer.timeout, _MAX_LOOKUP_S)

    def _names(self, group: Group, hashes: Sequence[bytes], end: bytes) -> list[bytes]:
        end = (group if group.span is None else self.first_group).tag + end
        return [block_hash + end for block_hash in hashes]

    async def _sizes(
        self, request: RequestRows, group: Group, hashes: Sequence[bytes], end: bytes
    ) -> Mapping[bytes, bool]:
        names = self._names(group, hashes, end)
        sizes = await self.cache.sizes(names, part=group.part, tenant=request.tenant, timeout=self._lookup_s)
        return {block_hash + group.tag: size is not None for block_hash, size in zip(hashes, sizes, strict=True)}

    def _runs(self, request: RequestRows, keys: Sequence[bytes], end: bytes) -> Iterator[_Run]:
        """Cut a call's keys into runs, in their own order. A key that ends within a chunk makes a run by itself."""
        hashes, positions = request.hashes[:], request.positions
        positions.update(zip(hashes[len(positions) :], range(len(positions), len(hashes)), strict=True))
        at = 0
        for tag, same_group in groupby(keys, lambda key: key[-GROUP_BYTES:]):
            group, own = self._groups[tag], [key[:-GROUP_BYTES] for key in same_group]
            chain = hashes[group.stride - 1 :: group.stride]
            while own:
                first = positions.get(own[0], 0) // group.stride
                count = _common_length(own, chain[first : first + len(own)]) or 1
                names = self._names(group, own[:count], end)
                yield _Run(group, slice(at, at + count), self._names(group, chain[:first], end), names, own[:count])
                own, at = own[count:], at + count

    async def _put(self, request: RequestRows, run: _Run, rows: NDArray[np.int64]) -> int:
        prompt_chunks = request.prompt_hashes // run.group.stride
        decode_from = max(prompt_chunks - len(run.prefix), 0)
        if padding := self.padding.get(run.group):
            await asyncio.to_thread(self._clear, rows, padding)
        stored = await self.cache.put(
            run.names,
            self._regions(rows),
            part=run.group.part,
            span=run.group.span,
            notes=request.notes(run.group, [request.positions.get(h, -1) for h in run.hashes])
            if request.notes
            else None,
            tenant=request.tenant,
            adapter=request.adapter_name,
            prefix=run.prefix,
            allow_gap=run.group.span is not None,  # vLLM may hand over a state before the rows of its chunk
            prompt_blocks=request.prompt_hashes // self.first_group.stride,
            decode_from=decode_from if decode_from < len(run.names) else None,
            zero_copy=True,
            record=run.group is self.first_group,
        )
        return stored.blocks

    async def _get(self, request: RequestRows, run: _Run, rows: NDArray[np.int64]) -> list[bool]:
        try:
            hit = await self.cache.get(
                run.names,
                self._regions(rows),
                part=run.group.part,
                tenant=request.tenant,
                prefix=run.prefix,
                prompt_blocks=request.prompt_hashes // self.first_group.stride,
                zero_copy=True,
                record=False,
            )
        except Overloaded:  # the prompt is long, and no slot came in time
            return [False] * len(run.names)
        return hit.each

    def _clear(self, rows: NDArray[np.int64], padding: Sequence[tuple[int, int]]) -> None:
        for start, stop in padding:
            self._rows[rows, start:stop] = 0

    def _regions(self, rows: NDArray[np.int64]) -> Regions:
        row_bytes = self._rows.strides[0]
        return Regions(self._rows.ctypes.data + rows * row_bytes, row_bytes, keep=self._rows)


async def _name_end(request: RequestRows, generation: bytes) -> bytes:
    """Return what follows vLLM's key in the names of a request's rows."""
    return generation + (await asyncio.to_thread(request.adapter.read_name) if request.adapter else b"")


def _common_length(one: list[bytes], other: list[bytes]) -> int:
    if one == other:
        return len(one)
    return next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(other))
