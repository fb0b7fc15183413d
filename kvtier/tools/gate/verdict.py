"""Judges a run's measurements against its limits. This module does no I/O.

A measurement with a confidence interval passes or fails only if the whole interval does, and is inconclusive otherwise.
A gate's status is the worst among its checks, and the verdict is the worst among the gates.
"""

from collections.abc import Iterable

from kvtier.tools.gate import intervals
from kvtier.tools.gate.config import Limits, Mix, flag_of
from kvtier.tools.gate.results import (
    GateCheck,
    GateResult,
    GateRun,
    Interval,
    RequestCounts,
    Side,
    SoakState,
    SoakWindow,
    Status,
    Unit,
    cached_share,
    format_value,
)

TITLES = {"G1": "The drive", "G2": "The baseline", "G3": "The gain", "G4": "The soak"}
METRICS = {"TTFT": "ttft_p50_s", "throughput": "output_tokens_per_s"}

_WORST_FIRST: tuple[Status, ...] = ("fail", "inconclusive", "skipped", "pass")
_PAST = {"fail": "failed", "inconclusive": "inconclusive", "skipped": "skipped", "pass": "passed"}
_DRIFTING: tuple[Mix, ...] = ("short", "reuse")  # the mixes checked for drift: long requests are too few
_DRIFT_SAMPLES = 15

_Findings = tuple[list[GateCheck], list[str]]


def judge(run: GateRun, skipped: dict[str, str]) -> None:
    """Fill in the run's gates and verdict. `skipped` gives the reason for each gate that lacks its inputs."""
    for name, find in {"G1": _drive, "G2": _baseline, "G3": _gain, "G4": _soak}.items():
        if name in skipped:
            run.gates[name] = GateResult(title=TITLES[name], status="skipped", notes=[skipped[name]])
        else:
            checks, notes = find(run)
            run.gates[name] = GateResult(title=TITLES[name], status=_worst(checks), checks=checks, notes=notes)
    worst = _worst(run.gates.values())
    run.verdict = "incomplete" if worst == "skipped" else worst
    groups = {status: [name for name, gate in run.gates.items() if gate.status == status] for status in _WORST_FIRST}
    run.summary = "; ".join(f"{', '.join(names)} {_PAST[status]}" for status, names in groups.items() if names) + "."
    if run.interrupted:
        run.summary += " The run was interrupted."


def change(run: GateRun, mix: Mix, clients: int, metric: str) -> Interval | None:
    """Return the candidate's change from the baseline: -0.25 is a quarter less."""
    if run.baseline is None or run.candidate is None:
        return None
    new, old = (
        [getattr(result, metric) for result in side.cell(mix, clients)] for side in (run.candidate, run.baseline)
    )
    compare = intervals.ratio if run.baseline.saved else intervals.paired_ratio
    return _as_change(compare(new, old, run.limits.confidence))


def _drive(run: GateRun) -> _Findings:
    if (drive := run.drive) is None:
        return [_unfinished("it was not measured")], []
    limits, checks, notes = run.limits, [], []
    for name in ("read_bandwidth_bytes_per_s", "read_latency_s", "write_bandwidth_bytes_per_s"):
        unit: Unit = "bytes_per_s" if "bandwidth" in name else "s"
        label, stated, samples = flag_of(name)[2:].replace("-", " "), getattr(limits, name), getattr(drive, name)
        found = intervals.mean(samples, limits.confidence)
        if not samples:
            notes.append("Write bandwidth was not measured: on a device, nothing is written.")
            if stated:
                checks.append(GateCheck(name=label, status="inconclusive", detail=f"leave {flag_of(name)} out"))
        elif stated is None and name.startswith("write"):
            notes += [f"Write bandwidth, not stated, is {format_value(found.value, unit)}."] if found else []
        elif stated is None:
            numbers = found.model_dump() if found else {}
            checks.append(GateCheck(name=label, status="skipped", unit=unit, detail=f"no {flag_of(name)}", **numbers))
        elif unit == "s":
            checks.append(_bounded(label, found, unit, at_most=stated * (1 + limits.drive_tolerance)))
        else:
            checks.append(_bounded(label, found, unit, at_least=stated * (1 - limits.drive_tolerance)))
    if drive.errors:
        checks.append(GateCheck(name="I/O errors", status="fail", detail=_causes(drive.errors)))
    if drive.doubt:
        checks.append(GateCheck(name="written data", status="inconclusive", detail=drive.doubt))
    if drive.in_use:
        notes.append("The store was open in another process, whose traffic counts against the drive.")
    return checks, notes


def _baseline(run: GateRun) -> _Findings:
    if (side := run.baseline) is None:
        return [_unfinished("it was not measured")], []
    notes = [f"From a run of {side.saved}. Whatever has changed since is not in the intervals."] if side.saved else []
    if (share := cached_share([result for result in side.rounds if result.mix == "reuse"]) or 0) > 0.5:
        notes.append(
            f"The baseline had {share:.0%} of the reuse mix cached, so it is not a recompute. "
            "Raise --documents until they outgrow the GPU's cache."
        )
    return _side(side, run), notes


def _gain(run: GateRun) -> _Findings:
    if run.baseline is None or run.candidate is None:
        return [_unfinished("it was not measured")], []
    limits, checks = run.limits, _side(run.candidate, run)
    if _worst(_side(run.baseline, run)) != "pass":
        # The baseline's failures count as slow requests, which would look like a gain for the candidate.
        return [*checks, GateCheck(name="baseline", status="inconclusive", detail="G2 did not pass")], []
    bounds: dict[Mix, tuple[float, float]] = {
        "reuse": (-limits.min_ttft_drop, limits.min_throughput_gain),
        "short": (limits.max_harm, -limits.max_harm),
    }
    for mix, (max_ttft, min_throughput) in bounds.items():
        for clients in run.workload.concurrency:
            ttft, throughput = (change(run, mix, clients, metric) for metric in METRICS.values())
            checks.append(_bounded(f"{mix} x{clients} TTFT", ttft, "change", at_most=max_ttft))
            checks.append(_bounded(f"{mix} x{clients} throughput", throughput, "change", at_least=min_throughput))
    noisy = any(check.status == "inconclusive" and check.low is not None for check in checks)
    return checks, ["More --rounds, or more requests in each, narrow the intervals."] if noisy else []


def _soak(run: GateRun) -> _Findings:
    if (soak := run.soak) is None:
        return [_unfinished("it did not begin")], []
    limits, notes = run.limits, []
    done = soak.elapsed_s >= soak.planned_s
    detail = f"{format_value(soak.elapsed_s, 's')} of {format_value(soak.planned_s, 's')}"
    checks = [GateCheck(name="duration", status="pass" if done else "inconclusive", detail=detail)]
    checks += [_errors(soak, limits), _answers(soak, limits)]
    for mix in _DRIFTING:
        drift = _as_change(_drift(soak, mix, limits.confidence))
        checks.append(_bounded(f"{mix} TTFT drift", drift, "change", at_most=limits.max_drift))
    if soak.checked and soak.largest_logprob_gap is None:
        notes.append("The server gives no logprobs, so an answer is right only if its text is the same.")
    if soak.checked and soak.checked_from_cache is None:
        notes.append("The server reports no cached tokens, so the checked answers may all have been recomputed.")
    if soak.cached_by_tier:
        notes.append(f"Cached tokens behind the checked answers, by tier: {_causes(soak.cached_by_tier)}.")
    if soak.resumes:
        notes.append(f"Times resumed: {soak.resumes}. The time between does not count, and was not watched.")
    return checks, notes


def _answers(soak: SoakState, limits: Limits) -> GateCheck:
    share = soak.wrong / max(soak.checked, 1)
    detail = f"{soak.wrong} of {soak.checked}"
    if soak.checked_from_cache is not None:
        detail += f", {soak.checked_from_cache} from cache"
    if soak.largest_logprob_gap is not None:
        detail += f", largest logprob gap {soak.largest_logprob_gap:.2g} of {soak.logprob_tolerance:g} allowed"
    if never_read_storage := bool(soak.cached_by_tier) and "storage" not in soak.cached_by_tier:
        detail += ", none from storage"
    status: Status = (
        "pass" if soak.checked and soak.checked_from_cache != 0 and not never_read_storage else "inconclusive"
    )
    status = "fail" if share > limits.max_wrong else status
    return GateCheck(
        name="wrong answers", status=status, unit="share", value=share, at_most=limits.max_wrong, detail=detail
    )


def _side(side: Side, run: GateRun) -> list[GateCheck]:
    checks = [_errors(side, run.limits)]
    return checks if side.is_complete(run.workload) else [*checks, _unfinished("not all rounds were run")]


def _errors(tally: RequestCounts, limits: Limits) -> GateCheck:
    share, limit = tally.failed_share, limits.max_errors
    detail = f"{tally.failed} of {tally.requests}" + (f": {_causes(tally.errors)}" if tally.errors else "")
    status: Status = "fail" if share > limit else "pass"
    return GateCheck(name="failed requests", status=status, unit="share", value=share, at_most=limit, detail=detail)


def _bounded(
    name: str, found: Interval | None, unit: Unit, *, at_least: float | None = None, at_most: float | None = None
) -> GateCheck:
    """Check an interval against its limit. The check is inconclusive if the interval straddles the limit."""
    check = GateCheck(name=name, status="inconclusive", unit=unit, at_least=at_least, at_most=at_most)
    if found is None:
        return check.model_copy(update={"detail": "too few samples"})
    ends = [
        (at_least is None or end >= at_least) and (at_most is None or end <= at_most) for end in (found.low, found.high)
    ]
    status = "pass" if all(ends) else "inconclusive" if any(ends) else "fail"
    return check.model_copy(update={"status": status, **found.model_dump()})


def _unfinished(why: str) -> GateCheck:
    return GateCheck(name="finished", status="inconclusive", detail=why)


def _worst(parts: Iterable[GateCheck | GateResult]) -> Status:
    return min((part.status for part in parts), key=_WORST_FIRST.index)


def _as_change(ratio: Interval | None) -> Interval | None:
    """Turn a ratio into a relative change: 0.75 becomes -0.25."""
    return ratio and Interval(value=ratio.value - 1, low=ratio.low - 1, high=ratio.high - 1)


def _causes(counts: dict[str, int]) -> str:
    return ", ".join(f"{cause} ({count})" for cause, count in counts.items())


def _drift(soak: SoakState, mix: Mix, confidence: float) -> Interval | None:
    """Return the ratio of TTFT in the soak's last third to TTFT in its first third.

    Neighbouring windows are correlated, so each sample merges several of them.
    """
    edges = [len(soak.windows) * number // _DRIFT_SAMPLES for number in range(_DRIFT_SAMPLES + 1)]
    means = [
        SoakWindow.merged(soak.windows[edges[number] : edges[number + 1]]).ttft_s(mix)
        for number in range(_DRIFT_SAMPLES)
    ]
    third = _DRIFT_SAMPLES // 3
    return intervals.ratio(list(filter(None, means[-third:])), list(filter(None, means[:third])), confidence)
