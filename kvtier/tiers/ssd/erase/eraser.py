"""Erasing segments: their purged and expired payloads, and whatever else lies in them without a record.

- What to erase is worked out from the segment's index pages, and again once its writers have been locked out.
- Payloads are erased durably before their records become tombstones. So after a kill, the records still show what is
  left to erase.
- A segment whose erasure did not finish is erased again by the next purge.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from kvtier.index.tags import NEVER
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.runtime.workers import Workers
from kvtier.tiers.ssd.erase.plan import ErasePlan
from kvtier.tiers.ssd.erase.wiper import Wiper
from kvtier.tiers.ssd.format.records import EXTENT, Records
from kvtier.tiers.ssd.index import stale
from kvtier.tiers.ssd.index.extents import ExtentMap, Segment
from kvtier.tiers.ssd.index.pages import IndexPages, lease_of
from kvtier.tiers.ssd.sharing.clean import CleanTracker
from kvtier.tiers.ssd.sharing.erase_lock import SegmentEraseLock
from kvtier.tiers.ssd.sharing.retention import Retention

T = TypeVar("T")

DRIVE_FAILED = "its drive failed"
_WRITER_STUCK = "a process is stuck in a write to it"
_IMAGE_ON_THE_LOOP_BYTES = 64 << 10


class _Scan(NamedTuple):
    """What a segment's index pages showed."""

    lease: int
    records: int
    covered_pages: int
    was_clean: bool
    kept: Records
    """The extents that stay."""
    gone: Records
    plan: ErasePlan


class SegmentEraser:
    """Erases segments while other processes use the store. Its calls return why they failed, or None."""

    def __init__(
        self,
        extents: ExtentMap,
        pages: IndexPages,
        retention: Retention,
        clean: CleanTracker,
        erase_lock: SegmentEraseLock,
        wiper: Wiper,
        cpu: Workers,
    ) -> None:
        self._extents, self._pages, self._retention, self._clean = extents, pages, retention, clean
        self._erase_lock, self._wiper, self._cpu = erase_lock, wiper, cpu
        self._steps = 0

    @property
    def steps(self) -> int:
        """A count that grows for as long as erasing makes progress."""
        return self._steps + self._wiper.batches

    def dirty(self) -> set[int]:
        """Return the segments that may hold payloads without a known record."""
        dirty = {s.number for s in self._unfilled() if not self._clean.is_clean(s.number, s.lease, s.covered_pages)}
        return dirty | self._pages.doubtful

    async def wait_for_writers(self) -> str | None:
        """Wait until every payload that is in flight now, in any process, has a record or has failed."""
        problem = None
        for number in [segment.number for segment in self._unfilled() if self._erase_lock.is_active(segment.number)]:
            async with self._erase_lock.exclusive(number) as is_held:
                self._steps += 1
                problem = problem if is_held else _WRITER_STUCK
        return problem

    async def erase_all(self, numbers: Sequence[int], namespaces: Collection[bytes]) -> str | None:
        """Erase these segments, even if some fail. In `namespaces`, this process's time to live applies too."""
        problems = [problem for number in numbers if (problem := await self.erase(number, namespaces))]
        if numbers and not await self._wiper.sync():
            problems.append(DRIVE_FAILED)
        return next(iter(problems), None)

    async def erase(self, number: int, namespaces: Collection[bytes]) -> str | None:
        """Erase one segment. Its payloads are then gone for good, and their records are after the next sync."""
        segment, began_ns = self._extents.segments[number], self._retention.ages.now_ns()
        # The expiry and the notes are worked out afresh from the records. What happens meanwhile is added to them.
        expires_ns, segment.expires_ns, notes, segment.stale = segment.expires_ns, NEVER, segment.stale, bytearray()
        self._pages.doubtful.discard(number)
        is_done = False
        try:
            scan = await self._scan(number, namespaces)
            if scan is not None and (scan.plan.ranges or scan.plan.rows):
                async with self._erase_lock.exclusive(number) as is_held:
                    if not is_held:
                        return _WRITER_STUCK
                    if (scan := await self._scan(number, namespaces)) is None or not await self._apply(
                        number, scan.plan
                    ):
                        return DRIVE_FAILED
                    if scan.lease and not scan.was_clean:
                        await self._clean.note_erased(number, scan.records, scan.lease, scan.covered_pages)
            if scan is None:
                return DRIVE_FAILED
            expires_ns = int(self._retention.expires_ns(scan.kept, namespaces).min(initial=NEVER))
            notes = bytearray(stale.of_records(self._extents.unindexed(number, scan.kept)))
            segment.forget_discarded(scan.gone, scan.kept)
            if (scan.lease, scan.records) == (segment.lease, segment.records):
                segment.covered_pages = scan.covered_pages
            segment.cleaned_ns, is_done = began_ns, scan.lease == segment.lease
            return None
        finally:
            segment.expires_ns = min(segment.expires_ns, expires_ns)
            segment.stale += notes
            if not is_done:
                self._pages.doubtful.add(number)

    def _unfilled(self) -> list[Segment]:
        """Return the segments that have been written, and have pages that no known record covers."""
        pages = self._extents.layout.segment_bytes // PAGE_BYTES
        return [segment for segment in self._extents.segments if segment.lease and segment.covered_pages < pages]

    async def _scan(self, number: int, namespaces: Collection[bytes]) -> _Scan | None:
        if (image := await self._pages.image(number)) is None:
            return None

        async def compute(work: Callable[[], T]) -> T:
            return work() if len(image) <= _IMAGE_ON_THE_LOOP_BYTES else await self._cpu.run_uninterrupted(work)

        self._steps += 1
        found = await compute(lambda: self._pages.decode(number, image, 0))
        lease = lease_of(found).number
        found = found.pick(found["lease"] == lease)
        dead = (found["kind"] == EXTENT) & self._retention.dead(found, namespaces, self._extents.lineage())
        kept, gone, covered_pages = found.pick(~dead), found.pick(dead), found.covered_pages()
        is_clean = self._clean.is_clean(number, lease, covered_pages)
        plan = await compute(lambda: ErasePlan.of(self._extents.layout, number, image, kept, gone, is_clean))
        records = int(found.positions.max(initial=-1)) + 1
        return _Scan(lease, records, covered_pages, is_clean, kept.extents(), gone, plan)

    async def _apply(self, number: int, plan: ErasePlan) -> bool:
        if not await self._wiper.wipe(plan.ranges):
            return False
        return not plan.rows or await self._pages.write(number, plan.first_page, plan.rows)
