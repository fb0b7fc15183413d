"""A node's tiers and links as data, and how long it takes to load or to recompute."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvtier.errors import KVTierError
from kvtier.eviction.base import Policy
from kvtier.limits import MAX_BLOCK_BYTES
from kvtier.policy.recompute import Prefill
from kvtier.settings.kinds import MAX_CAPACITY_BYTES
from kvtier.settings.units import GIB, YEAR_S, format_size
from kvtier.tools.plan import valkey
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.model import ModelSize
from kvtier.tools.sim.replay import Memory, SimTier

_DEEPEST_TOKENS = 1 << 24
_LARGEST_REPLAYED_BYTES = 4 * GIB - 1


@dataclass(frozen=True, slots=True)
class LinkSpec:
    token_bytes: int
    bytes_per_s: int
    """For the whole node."""
    request_bytes_per_s: int
    latency_s: float = 0.0
    carries_reclaim: bool = False


@dataclass(frozen=True, slots=True)
class TierKind:
    name: str
    """Its section of the settings."""
    token_bytes: int
    max_bytes: int
    processes: int
    """How many have a part of their own. The settings give one part's size."""
    price_per_hour: Callable[[int], float]
    """For so many bytes."""
    reads: Sequence[str] = ()
    """The links that a hit crosses."""
    writes: Sequence[str] = ()
    """Those that a put crosses."""
    rated_bytes_per_day: int | None = None
    """Flash has one, and with it a log and admission."""


class Speed(Prefill):
    """A token's cost grows in a line with its depth, as attention's does."""

    def __init__(self, tokens_per_s: float, doubling_tokens: int) -> None:
        self._tokens_per_s, self._doubling_tokens = tokens_per_s, doubling_tokens

    def estimate_s(self, start: Any, stop: Any) -> Any:
        """It takes arrays too."""
        return (stop - start) / self._tokens_per_s * (1 + (start + stop) / 2 / self._doubling_tokens)


class NodeSpec:
    """The copies of the model pool their caches, as if each request went to the one that has its prefix."""

    def __init__(self, model: ModelSize, given: Assumptions, chunk_tokens: int) -> None:
        self.given, self.chunk_tokens = given, chunk_tokens
        self.prefill = Speed(given.prefill_tokens_per_s, given.prefill_doubles_at_tokens)
        # Ranks that outnumber the KV heads hold the same ones. Only MLA's ranks share what is on flash.
        ram_bytes = model.bytes_per_token * -(-given.tensor_parallel // (model.kv_heads or 1))
        flash_bytes = model.bytes_per_token if model.latent_dim else ram_bytes
        self.block_bytes = flash_bytes * chunk_tokens
        if self.block_bytes > min(MAX_BLOCK_BYTES * given.tensor_parallel, _LARGEST_REPLAYED_BYTES):
            raise KVTierError(
                f"A chunk of {chunk_tokens} tokens would be {format_size(self.block_bytes)}, more than a block "
                "can be. Check the model's dimensions, --tensor-parallel and the chunk."
            )
        bus = LinkSpec(ram_bytes, given.pcie_bytes_per_s * given.gpus, given.pcie_bytes_per_s * given.tensor_parallel)
        self.links = {
            "to_gpu": bus,
            "from_gpu": bus,
            "ssd_read": LinkSpec(ram_bytes, given.read_bytes_per_s, given.read_bytes_per_s, given.read_latency_s, True),
            "ssd_write": LinkSpec(flash_bytes, given.write_bytes_per_s, given.write_bytes_per_s, 0.0, True),
        }
        hours = given.years * YEAR_S / 3600
        self.tiers = (
            TierKind("hbm", ram_bytes, given.hbm_bytes * given.gpus, given.gpus, self._added_gpus_price),
            TierKind(
                "host",
                ram_bytes,
                given.max_host_bytes,
                given.gpus,
                lambda size_bytes: size_bytes / GIB * given.ram_price_per_gib / hours,
                reads=("to_gpu",),
                writes=("from_gpu",),
            ),
            TierKind(
                "ssd",
                flash_bytes,
                min(given.drive_bytes, MAX_CAPACITY_BYTES),
                1,
                lambda _: given.drive_bytes / 1e12 * given.drive_price_per_tb / hours,
                reads=("ssd_read", "to_gpu"),
                writes=("from_gpu", "ssd_write"),
                rated_bytes_per_day=max(round(given.drive_bytes * given.drive_writes_per_day), 1),
            ),
        )
        """Fastest first. The first is the one that the node has already."""
        self._writers = 1 if model.latent_dim else given.tensor_parallel
        self.shared = None
        if given.nodes > 1:
            network = given.network_bytes_per_s
            request_speed = min(network, given.tensor_parallel * valkey.CLIENT_BYTES_PER_S)
            self.links["shared_read"] = LinkSpec(ram_bytes, network, request_speed, valkey.LATENCY_S)
            self.links["shared_write"] = LinkSpec(flash_bytes, network, request_speed)
            price_per_byte = (1 + given.shared_replicas) / given.nodes / GIB * given.ram_price_per_gib / hours
            self.shared = TierKind(
                "shared",
                flash_bytes,
                given.nodes * MAX_CAPACITY_BYTES,
                1,
                lambda size_bytes: self.maxmemory_bytes(size_bytes) * price_per_byte,
                reads=("shared_read", "to_gpu"),
                writes=("from_gpu", "shared_write"),
            )
            """Its size is the whole fleet's, and its price is one node's part."""
        self.all_tiers = (*self.tiers, self.shared) if self.shared else self.tiers

    def maxmemory_bytes(self, size_bytes: int) -> int:
        """Return what the primaries need together, to keep so many bytes of whole prefixes."""
        part_bytes = -(-self.block_bytes // self._writers)
        return math.ceil(size_bytes * valkey.stored_bytes(part_bytes) / part_bytes / valkey.WHOLE_SHARE)

    def build(self, kind: TierKind, size_bytes: int, policy: Policy) -> SimTier:
        if kind.rated_bytes_per_day:
            return LogTier(size_bytes, self.block_bytes, policy)
        return Memory(size_bytes // (kind.token_bytes * self.chunk_tokens), policy, self.block_bytes)

    def link_s(self, name: str, tokens: int) -> float:
        """How long one request has this link to itself for."""
        link = self.links[name]
        return link.latency_s + tokens * link.token_bytes / link.request_bytes_per_s if tokens else 0.0

    def load_s(self, links: Iterable[str], tokens: int) -> float:
        """Links work side by side, so the slowest decides."""
        return max((self.link_s(name, tokens) for name in links), default=0.0)

    def break_even_tokens(self, kind: TierKind) -> int | None:
        """Return the shortest prefix, in whole chunks, that loads from this tier sooner than it is recomputed."""
        lengths = range(self.chunk_tokens, _DEEPEST_TOKENS, self.chunk_tokens)
        at = bisect_left(lengths, True, key=lambda n: self.load_s(kind.reads, n) < self.prefill.estimate_s(0, n))
        return lengths[at] if at < len(lengths) else None

    def _added_gpus_price(self, hbm_bytes: int) -> float:
        return (hbm_bytes / self.given.hbm_bytes - self.given.gpus) * self.given.gpu_price_per_hour
