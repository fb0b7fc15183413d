"""Replays a trace on a simulated drive with several stores and placement strategies, and compares their wear.

Figures are taken only after the warm-up. Cases that must give the same result are replayed once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple, get_args

from kvtier.eviction.base import Policy
from kvtier.placement import STRATEGIES
from kvtier.placement.base import Streams
from kvtier.placement.handles import Roles
from kvtier.settings.units import YEAR_S
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tools.sim.log import DEFAULT_PLACEMENT, LogTier, require_segments
from kvtier.tools.sim.replay import PROGRESS_STEP, Progress, SimCache
from kvtier.tools.sizing.blocks import ReplicaLayout
from kvtier.tools.traces.trace import Trace
from kvtier.tools.wear.drive import SimDrive
from kvtier.tools.wear.flash import Flash, FlashMedium
from kvtier.tools.wear.slots import SlotTier
from kvtier.tools.wear.workload import LoopedTrace, distinct_bytes

StoreKind = Literal["fdp", "no-fdp", "slots"]


class WearCase(NamedTuple):
    """One row of the comparison: a store, a placement strategy, a worker count, and whether decode blocks are put."""

    store: StoreKind
    """kvtier's log on a drive with FDP or without it, or the slot store on a drive with FDP."""
    placement: str
    workers: int
    decode: bool


@dataclass(frozen=True, slots=True)
class WearResult:
    """The steady-state figures of one case. Host amplification is the log's, and device amplification the drive's."""

    host_amplification: float
    device_amplification: float
    total_amplification: float
    nand_bytes_per_token: float
    token_hit_rate: float
    reference_hit_rate: float
    """The hit rate if rewriting were free: one policy sees every hit and can use every byte of the store."""
    stalls_by_worker: list[int]
    life_years: float | None
    """The drive's life at the trace's rate. None if the trace takes no time, or nothing is written."""


class _ReplayCounts(NamedTuple):
    """What one replay counted after its warm-up."""

    hit_blocks: int
    put_bytes: int
    rewritten_bytes: int
    drives: dict[str, tuple[float, list[int]]]
    """For each placement strategy, the device's write amplification and each worker's stalls."""


class WearStudy:
    """The replays that a set of cases needs, on one trace and one drive."""

    def __init__(
        self,
        trace: Trace,
        blocks: ReplicaLayout,
        stored: ReplicaLayout,
        policy: Policy,
        drive: SimDrive,
        cases: Iterable[WearCase],
    ) -> None:
        """`stored` is `blocks` with the sizes that they have on flash."""
        self._trace, self._blocks, self._stored, self._policy, self._drive = trace, blocks, stored, policy, drive
        self.layout = Superblock.plan_device(b"", drive.store_bytes, 0, drive.unit_bytes)
        require_segments(self.layout)
        self.distinct_bytes = distinct_bytes(trace, stored)
        self.load = LoopedTrace(trace, drive.capacity_bytes * trace.unique_blocks // max(self.distinct_bytes, 1))
        self._equivalent = {case: self._simplest(case) for case in cases}
        # One replay of the slot store covers all placement strategies, and also gives the reference hit rate.
        self._slots: dict[tuple[int, bool], set[str]] = {}
        for case in self._equivalent.values():
            if case.store == "slots":
                self._slots.setdefault((case.workers, case.decode), set()).add(case.placement)
        for decode in {case.decode for case in self._equivalent} - {decode for _, decode in self._slots}:
            self._slots[1, decode] = set()
        self._logs = [case for case in dict.fromkeys(self._equivalent.values()) if case.store != "slots"]

    def __len__(self) -> int:
        """Return how many requests `run` replays."""
        return len(self.load) * (len(self._slots) + len(self._logs))

    def run(self, progress: Progress = lambda _: None) -> dict[WearCase, WearResult]:
        slots = {key: self._with_slots(*key, placements, progress) for key, placements in self._slots.items()}
        logs = {case: self._with_log(case, progress) for case in self._logs}
        references = {decode: replay.hit_blocks for (_, decode), replay in slots.items()}
        return {
            case: self._wear(logs.get(replayed) or slots[case.workers, case.decode], replayed, references[case.decode])
            for case, replayed in self._equivalent.items()
        }

    def _simplest(self, case: WearCase) -> WearCase:
        """Return the simplest case that must give the same result as this one."""
        handles = self._drive.handles
        count = handles if case.store == "slots" else Roles.of(handles).streams(self.layout.segments)
        one_stream = case.store != "no-fdp" and len(Streams(count, 0, case.workers).group) == 1
        if (one_stream and case.placement != "none") or (case.placement == "phase" and not case.decode):
            return case._replace(placement="worker")
        return case

    def _with_log(self, case: WearCase, progress: Progress) -> _ReplayCounts:
        drive, block_bytes, has_fdp = self._drive, self._stored.largest_block_bytes, case.store == "fdp"
        flash = drive.flash(block_bytes)
        tier = LogTier(
            drive.store_bytes,
            self._policy,
            placement=case.placement,
            workers=case.workers,
            unit_bytes=drive.unit_bytes * has_fdp,
            handles=drive.handles * has_fdp,
            medium=FlashMedium(flash, drive.unit_bytes, drive.unit_pages(block_bytes)),
            savings=self._stored.savings,
        )
        caches = [SimCache([tier.worker(rank)], self._blocks) for rank in range(case.workers)]

        def written() -> tuple[int, int]:
            return tier.written_bytes, tier.rewritten_bytes

        return self._replay(caches.__getitem__, case.workers, case.decode, written, {case.placement: flash}, progress)

    def _with_slots(self, workers: int, decode: bool, placements: set[str], progress: Progress) -> _ReplayCounts:
        drive, block_bytes = self._drive, self._stored.largest_block_bytes
        flashes = {placement: drive.flash(block_bytes) for placement in placements}
        tier = SlotTier(drive.store_bytes // block_bytes, block_bytes, self._policy, flashes)
        cache = SimCache([tier], self._stored)
        streams = [Streams(drive.handles, rank, workers) for rank in range(workers)]

        def cache_of(rank: int) -> SimCache:
            tier.streams = streams[rank]
            return cache

        return self._replay(
            cache_of, workers, decode, lambda: (tier.blocks.counters.written_bytes, 0), flashes, progress
        )

    def _replay(
        self,
        cache_of: Callable[[int], SimCache],
        workers: int,
        decode: bool,
        written: Callable[[], tuple[int, int]],
        flashes: Mapping[str, Flash],
        progress: Progress,
    ) -> _ReplayCounts:
        """Replay the looped trace. Workers are replicas of the model, and a conversation stays with one worker.

        `cache_of` returns a worker's cache, and `written` the bytes that have been put and rewritten so far.
        """
        stalls = {placement: [0] * workers for placement in flashes}
        hit_blocks, before = 0, (0, 0)
        for number, request in enumerate(self.load.requests(decode=decode)):
            if number == self.load.warm_up:
                hit_blocks, before = 0, written()
                for placement, flash in flashes.items():
                    flash.written_pages = flash.copied_pages = 0
                    stalls[placement] = [0] * workers
            cache = cache_of(rank := request.prompt_id % workers)
            # Divide the rank out of the id. Otherwise a worker's prompts would all map to a few of its streams.
            prompt_id = request.prompt_id // workers
            hit_blocks += (hit := cache.get(request.prompt)[0])
            if hit < len(request.prompt.keys):
                cache.put(request.prompt, "prefill", prompt_id)
            if request.answered:
                cache.put(request.answered, "decode", prompt_id)
            for placement, flash in flashes.items():
                stalls[placement][rank] += flash.stalls
                flash.stalls = 0
            if not (number + 1) % PROGRESS_STEP:
                progress(PROGRESS_STEP)
        progress(len(self.load) % PROGRESS_STEP)
        put_bytes, rewritten_bytes = (now - then for now, then in zip(written(), before, strict=True))
        drives = {placement: (flash.amplification, stalls[placement]) for placement, flash in flashes.items()}
        return _ReplayCounts(hit_blocks, put_bytes, rewritten_bytes, drives)

    def _wear(self, replay: _ReplayCounts, case: WearCase, reference_blocks: int) -> WearResult:
        trace, passes = self._trace, self.load.passes
        device, stalls = replay.drives[case.placement]
        host = 1 + replay.rewritten_bytes / max(replay.put_bytes, 1)
        nand_bytes, years = replay.put_bytes * host * device, passes * trace.duration_s / YEAR_S
        tokens = passes * max(int(trace.input_tokens.sum()), 1)
        return WearResult(
            host,
            device,
            host * device,
            nand_bytes / tokens,
            replay.hit_blocks * trace.block_tokens / tokens,
            reference_blocks * trace.block_tokens / tokens,
            stalls,
            years * self._drive.endurance_bytes / nand_bytes if years and nand_bytes else None,
        )


def cases(
    stores: Sequence[StoreKind], placements: Sequence[str], workers: Sequence[int], decode: bool | None
) -> Iterator[WearCase]:
    """Yield the cases to compare. An argument that is empty or None gets its default range."""
    loads = list(product(workers or (1, 4), (False, True) if decode is None else (decode,)))
    if not workers and decode is None:
        loads.remove((4, False))
    for (count, decoding), store in product(loads, stores or get_args(StoreKind)):
        defaults = [DEFAULT_PLACEMENT] if store == "no-fdp" and not stores else sorted(STRATEGIES)
        for placement in placements or defaults:
            yield WearCase(store, placement, count, decoding)
