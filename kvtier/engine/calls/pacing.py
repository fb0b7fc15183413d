"""How large a call's batches are, and how many it keeps in flight."""

from operator import attrgetter

from kvtier.engine.calls.transfers import Transfers
from kvtier.memory.buffers import Buffers
from kvtier.memory.copier import GPU_BATCH_BYTES, GPU_COPY_BYTES, QUEUED_COPIES
from kvtier.policy.tiering import TierRoles
from kvtier.runtime import clock
from kvtier.settings import Settings
from kvtier.tiers.base import Tier

BATCH_BLOCKS = 256
FEW_BLOCKS = 32
"""The bookkeeping of up to so many blocks is too quick to be worth spreading over turns of the loop."""

_WINDOW_BYTES = 64 << 20
_MIN_TAPERED_BYTES = 4 << 20
_MAX_BATCHES = 64
_LARGE_BLOCK_BYTES = 2 << 20  # a batch has so few of these that planning it is quick
_batch_bytes = attrgetter("batch_bytes")


class Pacing:
    """The limits on one call's batches."""

    def __init__(
        self, settings: Settings, roles: TierRoles[Tier], transfers: Transfers, buffers: Buffers | None, *, is_get: bool
    ) -> None:
        self._drives, self._transfers, self._is_get = roles.drives, transfers, is_get
        self._size_bytes = self._left_bytes = 0 if buffers is None else sum(buffers.sizes)
        self._local_bytes: int = min(map(_batch_bytes, roles.local or roles.remote))
        self._short_bytes: int = self._local_bytes
        self._long_bytes: int = self._local_bytes
        hbm, transfer = settings.hbm, settings.transfer
        on_gpu = buffers.on_gpu if buffers is not None else hbm is not None and hbm.device != "cpu"
        # A GPU's bus needs large batches. Under a rate they stay small, so that a call that times out has some result.
        self._on_bus = on_gpu and not (transfer.hbm_read_rate or transfer.hbm_write_rate or transfer.ssd_write_rate)
        if self._on_bus:
            # A put's batch is written back whole, so it has to be a small part of each drive.
            drives_bytes = [tier.blocks.capacity_bytes // 32 for tier in roles.drives]
            self._short_bytes = self._long_bytes = max(self._local_bytes, min([GPU_COPY_BYTES, *drives_bytes]))
            # A put's batch may have to fit in staging. A get's reads have their own limit, `io_bytes`.
            if is_get or not (roles.drives or roles.remote):
                # A batch pins its room, so each tier must have room for several.
                memory_bytes = [tier.blocks.capacity_bytes // 4 for tier in roles.memory]
                self._long_bytes = max(self._short_bytes, min([GPU_BATCH_BYTES, *memory_bytes]))
        self.plans_at_once = (
            self._on_bus and buffers is not None and min(buffers.sizes, default=0) >= _LARGE_BLOCK_BYTES
        )
        """Whether a call fills its window in one turn of the loop. Beside a busy thread, each turn can take 5 ms."""

    @property
    def max_batch_bytes(self) -> int:
        """Nothing overtakes a batch on a GPU's bus. So batches are short while smaller calls have had to wait there."""
        return self._short_bytes if self._on_bus and self._transfers.copier.bus_has_short_calls else self._long_bytes

    def io_bytes(self, tier: Tier) -> int:
        """Return the largest batch for a tier behind I/O.

        No I/O overlaps a put's first copy, or a get's last check. So batches taper off towards that end, each about
        twice the size of all that lie beyond it. That takes more turns of the loop, so those have to be quick.
        """
        if self._size_bytes <= _MIN_TAPERED_BYTES or self._transfers.budget.turns_are_slow:
            return min(self._local_bytes, tier.batch_bytes)
        tapered_bytes = self._left_bytes * 2 // 3 if self._is_get else 2 * (self._size_bytes - self._left_bytes)
        return min(self._local_bytes, tier.batch_bytes, max(tapered_bytes, _MIN_TAPERED_BYTES))

    def note_launched(self, size_bytes: int) -> None:
        """Count a batch, and find out how long the loop takes to come round."""
        self._left_bytes -= size_bytes
        if self._size_bytes > _MIN_TAPERED_BYTES:
            self._transfers.budget.time_turn()

    def is_full(self, batches: int, size_bytes: int, depth: int) -> bool:
        """Whether a call has enough in flight: `depth` batches at least, and twice what the drive takes at once.

        To plan further ahead would only be a burst of work for the loop.
        """
        drive_links = self._drives[0].link_sets.values() if self._drives else ()
        ahead_bytes = 2 * sum(links.read.link.window.width_bytes(clock.now_s()) for links in drive_links)
        ahead_bytes = ahead_bytes or _WINDOW_BYTES
        # A GPU gets its full queue of copies, and one batch more that is ready to follow them.
        bus_has_room = self._on_bus and size_bytes <= QUEUED_COPIES * GPU_COPY_BYTES
        min_batches = max(depth, QUEUED_COPIES + 1) if bus_has_room else depth
        return batches >= _MAX_BATCHES or (batches >= min_batches and size_bytes >= ahead_bytes)
