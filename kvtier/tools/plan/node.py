"""The planner's model of one node: its tiers and links, and the time to load a prefix or to recompute it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvtier.errors import KVTierError
from kvtier.eviction.base import Policy
from kvtier.policy.recompute import Prefill, Stretch, worth_loading
from kvtier.settings.kinds import MAX_CAPACITY_BYTES
from kvtier.settings.units import GIB, YEAR_S, format_size
from kvtier.tools.plan import valkey
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimMemory, SimTier
from kvtier.tools.sizing.blocks import ReplicaLayout, writers
from kvtier.tools.sizing.model import ModelSize

_MAX_PREFIX_TOKENS = 1 << 24
_LARGEST_REPLAYED_BYTES = 4 * GIB - 1


@dataclass(frozen=True, slots=True)
class LinkSpec:
    """One direction of a bus, a drive or a network."""

    copies: int
    """How many times each byte crosses it. Ranks that share one stored copy each load their own."""
    bytes_per_s: int
    """The bandwidth that the whole node has."""
    request_bytes_per_s: int
    """The bandwidth that a single request can use."""
    latency_s: float = 0.0
    carries_reclaim: bool = False
    is_packed: bool = False
    """Whether blocks cross it at their stored size."""


@dataclass(frozen=True, slots=True)
class TierSpec:
    """A tier that the node has or could add: its limit, its price and the links that it uses."""

    name: str
    """The name of the tier's section in the settings."""
    copies: int
    """How many times the tier holds each byte."""
    max_bytes: int
    processes: int
    """The number of processes among which the tier is split. The settings give the size of one part."""
    price_per_hour: Callable[[int], float]
    """Gives the tier's hourly price from its size in bytes."""
    reads: Sequence[str] = ()
    """The links that a hit crosses."""
    writes: Sequence[str] = ()
    """The links that a put crosses."""
    rated_bytes_per_day: int | None = None
    """The rated endurance of all drives. It is set only for flash, which is replayed with a log and admission."""


class PrefillModel(Prefill):
    """Prefill time from a formula. A token's cost grows linearly with its depth, as that of attention does."""

    def __init__(self, tokens_per_s: float, doubling_tokens: int) -> None:
        self._tokens_per_s, self._doubling_tokens = tokens_per_s, doubling_tokens

    def estimate_s(self, start: Any, stop: Any) -> Any:
        """Return the time to prefill the tokens from `start` to `stop`. Both may be arrays."""
        return (stop - start) / self._tokens_per_s * (1 + (start + stop) / 2 / self._doubling_tokens)


class NodeSpec:
    """One node's tiers, links and prefill speed, for one model.

    The model's replicas on the node are taken to pool their caches, as if each request went to the replica that has its
    prefix. Bytes are counted as often as flash stores them, and each tier and link has some `copies` of those. Flash,
    the shared tier and their links have the sizes in `stored`, and the others those in `layout`.
    """

    def __init__(self, model: ModelSize, assumed: Assumptions, chunk_tokens: int) -> None:
        self.assumed, self.chunk_tokens = assumed, chunk_tokens
        self.prefill = PrefillModel(assumed.prefill_tokens_per_s, assumed.prefill_doubles_at_tokens)
        self._writers = writers(model, assumed.tensor_parallel)
        self.layout = ReplicaLayout(model, chunk_tokens, self._writers)
        self.layout.join_states()
        self.stored = self.layout.packed(assumed.bfloat16_packing)
        copies = assumed.tensor_parallel // self._writers
        if (block_bytes := self.layout.largest_block_bytes) > _LARGEST_REPLAYED_BYTES:
            raise KVTierError(
                f"A chunk of {chunk_tokens} tokens would be {format_size(block_bytes)}, more than a block "
                "can be. Check the model's dimensions, --tensor-parallel and the chunk."
            )
        bus = LinkSpec(
            copies, assumed.pcie_bytes_per_s * assumed.gpus, assumed.pcie_bytes_per_s * assumed.tensor_parallel
        )
        # A prefix lies on all drives, so even one request has the bandwidth of all.
        read_rate, write_rate = assumed.read_bytes_per_s * assumed.drives, assumed.write_bytes_per_s * assumed.drives
        flash_bytes = assumed.drive_bytes * assumed.drives
        self.links = {
            "to_gpu": bus,
            "from_gpu": bus,
            "ssd_read": LinkSpec(
                copies, read_rate, read_rate, assumed.read_latency_s, carries_reclaim=True, is_packed=True
            ),
            "ssd_write": LinkSpec(1, write_rate, write_rate, carries_reclaim=True, is_packed=True),
        }
        hours = assumed.years * YEAR_S / 3600
        self.tiers = (
            TierSpec("hbm", copies, assumed.hbm_bytes * assumed.gpus, assumed.gpus, self._added_gpus_price),
            TierSpec(
                "host",
                1 if assumed.host == "pool" else copies,
                assumed.max_host_bytes,
                1 if assumed.host == "pool" else assumed.gpus,
                lambda size_bytes: size_bytes / GIB * assumed.ram_price_per_gib / hours,
                reads=("to_gpu",),
                writes=("from_gpu",),
            ),
            TierSpec(
                "ssd",
                1,
                min(flash_bytes, MAX_CAPACITY_BYTES),
                1,
                lambda _: flash_bytes / 1e12 * assumed.drive_price_per_tb / hours,
                reads=("ssd_read", "to_gpu"),
                writes=("from_gpu", "ssd_write"),
                rated_bytes_per_day=max(round(flash_bytes * assumed.drive_writes_per_day), 1),
            ),
        )
        """The local tiers, fastest first. The node has the first one already."""
        self.shared = None
        if assumed.nodes > 1:
            network = assumed.network_bytes_per_s
            request_speed = min(network, assumed.tensor_parallel * valkey.CLIENT_BYTES_PER_S)
            self.links["shared_read"] = LinkSpec(copies, network, request_speed, valkey.LATENCY_S, is_packed=True)
            self.links["shared_write"] = LinkSpec(1, network, request_speed, is_packed=True)
            price_per_byte = (1 + assumed.shared_replicas) / assumed.nodes / GIB * assumed.ram_price_per_gib / hours
            self.shared = TierSpec(
                "shared",
                1,
                assumed.nodes * MAX_CAPACITY_BYTES,
                1,
                lambda size_bytes: self.maxmemory_bytes(size_bytes) * price_per_byte,
                reads=("shared_read", "to_gpu"),
                writes=("from_gpu", "shared_write"),
            )
            """The shared tier. Its size is for the whole fleet, and its price is one node's part."""
        self.all_tiers = (*self.tiers, self.shared) if self.shared else self.tiers

    def maxmemory_bytes(self, size_bytes: int) -> int:
        """Return the `maxmemory` that the primaries need together, to hold `size_bytes` of unbroken prefixes."""
        part_bytes = -(-self.stored.largest_block_bytes // self._writers)
        return math.ceil(size_bytes * valkey.stored_bytes(part_bytes) / part_bytes / valkey.WHOLE_SHARE)

    def build(self, spec: TierSpec, size_bytes: int, policy: Policy) -> SimTier:
        """Return a simulated tier of this size."""
        if spec.rated_bytes_per_day:
            return LogTier(size_bytes, policy, savings=self.stored.savings)
        chunk_bytes = self.layout.chunk_bytes
        return SimMemory(size_bytes // (spec.copies * chunk_bytes), policy, chunk_bytes)

    def layout_on(self, name: str) -> ReplicaLayout:
        """Return the sizes with which blocks cross a link."""
        return self.stored if self.links[name].is_packed else self.layout

    def link_s(self, name: str, size_bytes: int) -> float:
        """Return how long these bytes take to cross a link that nothing else is using."""
        link = self.links[name]
        return link.latency_s + size_bytes * link.copies / link.request_bytes_per_s if size_bytes else 0.0

    def load_s(self, links: Iterable[str], tokens: int) -> float:
        """Return how long a prefix and its checkpoint take to cross `links`. Links overlap, so the slowest decides."""
        chunks = tokens / self.chunk_tokens
        return max((self._prefix_s(name, chunks, math.ceil(chunks)) for name in links), default=0.0)

    def worth_loading(self, first: int, stretches: Sequence[Stretch]) -> int:
        """Return the position up to which these rows, with a checkpoint, load sooner than they are recomputed."""
        checkpoint = [own._replace(size_bytes=0) for own in stretches[-1:] if self.layout.sides]
        ends = {name: own.stop for own in checkpoint for name in own.links}

        def load_s(name: str, rows_bytes: int) -> float:
            return self._prefix_s(name, rows_bytes / self.layout.chunk_bytes, ends.get(name, 0))

        return worth_loading(first, stretches, self.prefill, self.chunk_tokens, load_s, None, checkpoint).stop

    def break_even_tokens(self, spec: TierSpec) -> int | None:
        """Return the shortest prefix, in whole chunks, that loads from this tier sooner than it is recomputed."""
        lengths = range(self.chunk_tokens, _MAX_PREFIX_TOKENS, self.chunk_tokens)
        at = bisect_left(lengths, True, key=lambda n: self.load_s(spec.reads, n) < self.prefill.estimate_s(0, n))
        return lengths[at] if at < len(lengths) else None

    def _prefix_s(self, name: str, chunks: float, end: int) -> float:
        """Return how long so many chunks take to cross a link, with the checkpoint at position `end`."""
        layout = self.layout_on(name)
        return self.link_s(name, round(chunks * layout.chunk_bytes) + layout.checkpoint_bytes(end))

    def _added_gpus_price(self, hbm_bytes: int) -> float:
        return (hbm_bytes / self.assumed.hbm_bytes - self.assumed.gpus) * self.assumed.gpu_price_per_hour
