"""How large a call's steps are, and how many it plans ahead."""

from kvtier.engine.parts import Parts
from kvtier.memory.buffers import Buffers
from kvtier.memory.copier import GPU_COPY_BYTES, GPU_THREADS
from kvtier.runtime import clock
from kvtier.tiers.base import Tier

_WINDOW_BYTES = 64 << 20
_MAX_BATCHES = 64


class Pacing:
    def __init__(self, parts: Parts, buffers: Buffers | None) -> None:
        local = [tier for tier in parts.tiers if tier is not parts.shared] or parts.tiers
        self._queue = parts.queues.get("ssd_read")
        self.widest_bytes = self._local_bytes = min(tier.batch_bytes for tier in local)
        hbm, transfer = parts.settings.hbm, parts.settings.transfer
        on_gpu = buffers.on_gpu if buffers is not None else hbm is not None and hbm.device != "cpu"
        # Under a rate, steps are small, so that a call that times out has something to show.
        self._on_bus = on_gpu and not (transfer.hbm_read_rate or transfer.hbm_write_rate or transfer.ssd_write_rate)
        if self._on_bus:
            # A put's step goes on down the tiers, and has to be a small part of a store.
            stores = [tier.blocks.capacity_bytes // 32 for tier in parts.tiers if tier.name == "ssd"]
            self.widest_bytes = max(self._local_bytes, min([GPU_COPY_BYTES, *stores]))

    def batch_bytes(self, source: Tier) -> int:
        """A durable tier sets the pace of what comes from it."""
        return min(self._local_bytes, source.batch_bytes)

    def is_far_enough(self, batches: int, size_bytes: int, stages: int) -> bool:
        """Plan twice what the drive may have in flight. More would only be a burst of work for the loop."""
        ahead_bytes = 2 * self._queue.link.window.width_bytes(clock.now_s()) if self._queue else _WINDOW_BYTES
        min_batches = max(stages, GPU_THREADS + 1) if self._on_bus else stages
        return batches >= _MAX_BATCHES or (batches >= min_batches and size_bytes >= ahead_bytes)
