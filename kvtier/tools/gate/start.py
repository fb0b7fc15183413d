"""Where a run starts from: nothing, a saved baseline, or its own earlier state."""

import os
import secrets
from datetime import UTC, datetime
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.tools.gate import files
from kvtier.tools.gate.plan import GatePlan
from kvtier.tools.gate.results import GateRun


def skipped_gates(plan: GatePlan) -> dict[str, str]:
    """Return the gates that lack their inputs, and what those are."""
    skipped = {}
    if plan.store is None or not plan.limits.states_the_drive:
        skipped["G1"] = "It needs --store, --read-bandwidth and --read-latency."
    if not (plan.baseline or plan.save_baseline):
        skipped["G2"] = skipped["G3"] = "It needs --baseline."
    if not plan.soak_s:
        skipped["G4"] = "--soak is 0."
    if not plan.candidate_url:
        why = "This run only saves a baseline." if plan.save_baseline else "It needs the candidate's URL."
        skipped["G3"] = skipped["G4"] = why
    return skipped


def first_state(plan: GatePlan) -> GateRun:
    if os.path.exists(state := plan.out / files.STATE) and plan.resume:
        run = _resumed(plan, state)
    elif any(os.path.lexists(plan.out / name) for name in (files.STATE, files.RESULT, files.REPORT)):
        advice = f"It has no {files.STATE} to resume from, so choose" if plan.resume else "Add --resume, or choose"
        raise KVTierError(f"{plan.out} holds an earlier run. {advice} another --out.")
    else:
        seed = secrets.randbits(32) if plan.seed is None else plan.seed
        started = datetime.now(UTC).isoformat(timespec="seconds")
        run = GateRun(started=started, seed=seed, workload=plan.workload, limits=plan.limits)
    if plan.baseline_file and run.baseline is None and run.soak is None:
        _adopt_baseline(run, plan, plan.baseline_file)
    return run


def _adopt_baseline(run: GateRun, plan: GatePlan, path: Path) -> None:
    if not os.path.exists(path):
        raise KVTierError(f"--baseline {path} is neither a file nor a URL that starts with http:// or https://.")
    saved = files.read(path)
    if saved.baseline is None or not saved.baseline.is_complete(saved.workload):
        raise KVTierError(f"{path} holds no complete baseline. Make one with --save-baseline.")
    _check_same(plan, saved, f"The baseline in {path} ran another workload")
    run.baseline = saved.baseline.model_copy(update={"saved": saved.baseline.saved or saved.started})
    run.seed = saved.seed


def _resumed(plan: GatePlan, state: Path) -> GateRun:
    """Limits and the soak's length may change, since they alter no measurement."""
    run, more = files.read(state), []
    if soak := run.soak:
        soak.planned_s = plan.soak_s or soak.planned_s
        for name, was, now in (
            ("--soak-concurrency", soak.concurrency, plan.soak_concurrency),
            ("--logprob-tolerance", soak.logprob_tolerance, plan.logprob_tolerance),
        ):
            more += [f"{name} was {was} and is now {now}"] if was != now else []
    _check_same(plan, run, f"Cannot resume the run in {plan.out}", *more)
    run.limits, run.interrupted = plan.limits, False
    return run


def _check_same(plan: GatePlan, saved: GateRun, what: str, *more: str) -> None:
    differences = [*plan.workload.differences(saved.workload), *more]
    if plan.seed not in (None, saved.seed):
        differences.append(f"--seed was {saved.seed} and is now {plan.seed}")
    if differences:
        raise KVTierError(f"{what}: {'; '.join(differences)}.")
