"""A run's files, and the state that a run starts from: nothing, a saved baseline, or its own earlier state.

Each file is replaced atomically, so a killed run leaves either the old version or the new one.
"""

import fcntl
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pydantic

from kvtier.errors import KVTierError, explained
from kvtier.tools.gate.config import GateConfig
from kvtier.tools.gate.results import FORMAT, GateRun

RESULT, REPORT, STATE = "result.json", "report.html", "state.json"
_MAX_BYTES = 256 << 20


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other runs out of the output directory."""
    with explained(f"Cannot write to --out {out}"):
        fd = os.open(out, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KVTierError(f"Another run is using {out}.") from None
        except OSError:
            pass  # NFS cannot lock a directory
        yield
    finally:
        os.close(fd)


def check_replaceable(path: Path) -> None:
    """Raise unless a baseline can be saved at `path`. It may replace a saved run, but no other file."""
    with explained(f"Cannot write to --save-baseline {path}"):
        tempfile.TemporaryFile(dir=path.parent).close()
    if os.path.lexists(path):
        try:
            read(path)
        except KVTierError:
            raise KVTierError(f"--save-baseline would replace {path}, which is not a saved run.") from None


def write(path: Path, text: str) -> None:
    """Replace a file atomically."""
    draft = path.with_name(f".{path.name}.new")
    with explained(f"Cannot write {path}"):
        try:
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def result_text(run: GateRun) -> str:
    """Return result.json, which leaves out what is needed only to resume a soak."""
    return json.dumps(run.model_dump(mode="json", exclude={"soak": {"references", "next_document"}}), indent=2)


def read(path: Path) -> GateRun:
    """Read a saved run: a state.json, a result.json or a baseline."""
    with explained(f"Cannot read the saved run {path}"), path.open("rb") as file:
        raw = file.read(_MAX_BYTES)
    try:
        values = json.loads(raw)
    except (ValueError, RecursionError):
        raise KVTierError(f"{path} is not JSON, so it is not a run that `kvtier gate` saved.") from None
    found = values.get("format") if isinstance(values, dict) else None
    if not isinstance(found, str) or not found.startswith("kvtier-gate/"):
        raise KVTierError(f"{path} is not a run that `kvtier gate` saved.")
    if found != FORMAT:
        raise KVTierError(f"{path} has format {found!r}, and this kvtier reads {FORMAT!r}.")
    try:
        return GateRun.model_validate(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise KVTierError(f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def skipped_gates(config: GateConfig) -> dict[str, str]:
    """Return the gates that lack their inputs, each with the reason."""
    skipped = {}
    if not config.measures_drive:
        skipped["G1"] = "It needs --store, --read-bandwidth and --read-latency."
    if not (config.baseline or config.save_baseline):
        skipped["G2"] = skipped["G3"] = "It needs --baseline."
    if not config.soak_s:
        skipped["G4"] = "--soak is 0."
    if not config.candidate_url:
        why = "This run only saves a baseline." if config.save_baseline else "It needs the candidate's URL."
        skipped["G3"] = skipped["G4"] = why
    return skipped


def initial_run(config: GateConfig) -> GateRun:
    """Return the run to go on with: the saved one if resuming, and otherwise a new one."""
    if os.path.exists(state := config.out / STATE) and config.resume:
        run = _resumed(config, state)
    elif any(os.path.lexists(config.out / name) for name in (STATE, RESULT, REPORT)):
        advice = f"It has no {STATE} to resume from, so choose" if config.resume else "Add --resume, or choose"
        raise KVTierError(f"{config.out} holds an earlier run. {advice} another --out.")
    else:
        seed = secrets.randbits(32) if config.seed is None else config.seed
        started = datetime.now(UTC).isoformat(timespec="seconds")
        run = GateRun(started=started, seed=seed, workload=config.workload, limits=config.limits)
    if config.baseline_file and run.baseline is None and run.soak is None:
        _adopt_baseline(run, config, config.baseline_file)
    return run


def _adopt_baseline(run: GateRun, config: GateConfig, path: Path) -> None:
    if not os.path.exists(path):
        raise KVTierError(f"--baseline {path} is neither a file nor a URL that starts with http:// or https://.")
    saved = read(path)
    if saved.baseline is None or not saved.baseline.is_complete(saved.workload):
        raise KVTierError(f"{path} holds no complete baseline. Make one with --save-baseline.")
    _check_same(config, saved, f"The baseline in {path} ran another workload")
    run.baseline = saved.baseline.model_copy(update={"saved": saved.baseline.saved or saved.started})
    run.seed = saved.seed


def _resumed(config: GateConfig, state: Path) -> GateRun:
    """Load the run to resume. Its limits and the soak's length may change, since they alter no measurement."""
    run, more = read(state), []
    if soak := run.soak:
        soak.planned_s = config.soak_s or soak.planned_s
        for name, was, now in (
            ("--soak-concurrency", soak.concurrency, config.soak_concurrency),
            ("--logprob-tolerance", soak.logprob_tolerance, config.logprob_tolerance),
        ):
            more += [f"{name} was {was} and is now {now}"] if was != now else []
    _check_same(config, run, f"Cannot resume the run in {config.out}", *more)
    run.limits, run.interrupted = config.limits, False
    return run


def _check_same(config: GateConfig, saved: GateRun, what: str, *more: str) -> None:
    differences = [*config.workload.differences(saved.workload), *more]
    if config.seed not in (None, saved.seed):
        differences.append(f"--seed was {saved.seed} and is now {config.seed}")
    if differences:
        raise KVTierError(f"{what}: {'; '.join(differences)}.")
