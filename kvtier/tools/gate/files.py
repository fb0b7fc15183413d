"""A run's files: each is replaced whole, so that a kill leaves the old one or the new."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pydantic

from kvtier.errors import KVTierError, explained
from kvtier.tools.gate.results import FORMAT, GateRun

RESULT, REPORT, STATE = "result.json", "report.html", "state.json"
_MAX_BYTES = 256 << 20


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Make the directory, and keep other runs out of it. One that was made for nothing is removed again."""
    made = not os.path.exists(out)
    with explained(f"Cannot write to --out {out}"):
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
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
        if made and os.path.isdir(out) and not os.listdir(out):
            out.rmdir()


def check_replaceable(path: Path) -> None:
    """A baseline may replace an earlier one, and nothing else."""
    with explained(f"Cannot write to --save-baseline {path}"):
        tempfile.TemporaryFile(dir=path.parent).close()
    if os.path.lexists(path):
        try:
            read(path)
        except KVTierError:
            raise KVTierError(f"--save-baseline would replace {path}, which is not a saved run.") from None


def write(path: Path, text: str) -> None:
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
    return json.dumps(run.model_dump(mode="json", exclude={"soak": {"references", "next_document"}}), indent=2)


def read(path: Path) -> GateRun:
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
