"""The specification of the drive that is simulated."""

import math
from dataclasses import dataclass
from typing import Any, Self

from kvtier.errors import KVTierError
from kvtier.settings.units import GIB, format_size
from kvtier.tools.sizing.blocks import ReplicaLayout
from kvtier.tools.traces.trace import Trace
from kvtier.tools.wear.flash import Flash
from kvtier.tools.wear.workload import distinct_bytes

_DEFAULT_UNIT_BYTES, _MIN_UNITS, _DEFAULT_SHARE = 6 * GIB, 128, 0.1


@dataclass(frozen=True, slots=True)
class SimDrive:
    """A simulated drive: its capacity, FDP reclaim unit and placement handles, spare flash and endurance."""

    capacity_bytes: int
    unit_bytes: int
    handles: int = 8
    over_provisioning: float = 0.07
    """The spare flash beyond the capacity, as a share of the capacity."""
    fill: float = 0.9
    """The share of the capacity that the store takes."""
    cycles: int = 3000
    """How many times the flash can be erased."""

    @classmethod
    def sized(
        cls,
        trace: Trace,
        layout: ReplicaLayout,
        capacity_bytes: int | None,
        unit_bytes: int | None,
        fill: float = 0.9,
        **others: Any,
    ) -> Self:
        """Return a drive for this trace, choosing the sizes that are None. `others` are further fields.

        By default the store has room for a tenth of the trace's blocks, and a small drive gets small reclaim units.
        """
        block_bytes = layout.largest_block_bytes
        if capacity_bytes is None:
            blocks = math.ceil(_DEFAULT_SHARE * (distinct_bytes(trace, layout) / block_bytes) / fill)
            capacity_bytes = max(blocks * block_bytes, _MIN_UNITS * (unit_bytes or block_bytes))
        if unit_bytes is None:
            unit_bytes = max(min(_DEFAULT_UNIT_BYTES, capacity_bytes // _MIN_UNITS) // block_bytes, 1) * block_bytes
        if unit_bytes < block_bytes:
            raise KVTierError(
                f"A reclaim unit of {format_size(unit_bytes)} is less than a block of {format_size(block_bytes)}, "
                "which is the least that the model of the flash counts. Choose a larger --unit."
            )
        return cls(capacity_bytes, unit_bytes, fill=fill, **others)

    @property
    def store_bytes(self) -> int:
        return int(self.fill * self.capacity_bytes)

    @property
    def units(self) -> int:
        return math.ceil(self.capacity_bytes * (1 + self.over_provisioning) / self.unit_bytes)

    @property
    def endurance_bytes(self) -> int:
        return self.units * self.unit_bytes * self.cycles

    def unit_pages(self, block_bytes: int) -> int:
        """Return the pages in a reclaim unit. A model page is the largest block, shrunk so that pages divide a unit."""
        return -(-self.unit_bytes // block_bytes)

    def flash(self, block_bytes: int) -> Flash:
        unit_pages = self.unit_pages(block_bytes)
        return Flash(self.units * unit_pages, unit_pages, self.units)
