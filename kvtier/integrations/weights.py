"""A checksum of a model's files, so that new weights under an old name never meet the old weights' KV."""

import fcntl
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from xxhash import xxh3_128

from kvtier import digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npz")
_READ_BYTES = 8 << 20
_THREADS = 8


def identify(
    name: str, revision: str | None, download_dir: str | None, started_s: float | None = None
) -> tuple[bytes, str | None]:
    """Return the checksum of a model, given its path or its name on the hub, and any reason to distrust it."""
    folder = folder_of(name, revision, download_dir)
    files = model_files(folder)
    summed = checksum(files)
    if not files:
        return summed, f"The weights of {name} are not loaded from files here"
    # The first download of a model comes after the start, and cannot have replaced other weights.
    is_only_download = not os.path.exists(name) and len(os.listdir(folder.parent)) == 1
    if not is_only_download and changed_since_start(files, started_s):
        return summed, f"The weights of {name} have changed since it started"
    return summed, None


def folder_of(name: str, revision: str | None, download_dir: str | None) -> Path:
    """Return a model's path, or else where the hub's client has downloaded it, if it has."""
    if os.path.exists(name):
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    for folder in (download_dir, None):
        for marker in ("config.json", "adapter_config.json", "params.json"):
            with suppress(ValueError):  # not a valid name on the hub
                found = try_to_load_from_cache(name, marker, cache_dir=folder, revision=revision)
                if isinstance(found, str) and model_files(Path(found).parent):
                    return Path(found).parent
    return Path(name)


def model_files(path: Path) -> list[Path]:
    """Return the weights, with the configuration and code beside them, or nothing if there are no weights."""
    with suppress(OSError):
        files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.is_file())
        if path.is_file() or any(file.suffix in _WEIGHTS for file in files):
            return [file for file in files if file == path or file.suffix in (*_WEIGHTS, ".json", ".py")]
    return []


def checksum(files: list[Path]) -> bytes:
    with ThreadPoolExecutor(_THREADS) as pool:
        return digest(dict(zip((file.name for file in files), pool.map(_cached_checksum, files), strict=True)))


def contents_checksum(file: Path) -> str:
    """Return the checksum of a small file, without its name. The file is read at each start."""
    return xxh3_128(file.read_bytes()).hexdigest()


def changed_since_start(files: list[Path], started_s: float | None = None) -> bool:
    """Whether what an engine loaded may not be what is there now. By default it started with this process."""
    if started_s is None:
        ticks = int(Path("/proc/self/stat").read_text(errors="replace").rpartition(")")[2].split()[19])
        started_s = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return max(map(_changed_s, {step for file in files for step in _path_steps(file.absolute())})) > started_s


def _path_steps(path: Path) -> set[Path]:
    """Return every folder, link and file that opening a path passes."""
    steps = {path, *path.parents}
    return steps.union(*(_path_steps(step.parent / step.readlink()) for step in steps if step.is_symlink()))


def _changed_s(step: Path) -> float:
    """Return when a file, link or folder was last changed or moved.

    A change to a folder's entries does not count. It sets both of the folder's times, while a move sets only ctime.
    """
    found = step.lstat()
    return 0.0 if stat.S_ISDIR(found.st_mode) and found.st_ctime_ns == found.st_mtime_ns else found.st_ctime


def _cached_checksum(file: Path) -> str:
    """Return a file's checksum, computed once on each host. Ranks that start together wait for the one that reads."""
    found = file.stat()
    name = f"{found.st_dev}-{found.st_ino}-{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"
    with ExitStack() as stack:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvtier/weights")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            saved = stack.enter_context((folder / name).open("a+b", buffering=0))
            fcntl.flock(saved, fcntl.LOCK_EX)
            known = os.pread(saved.fileno(), 64, 0)
        except (OSError, RuntimeError):
            return _read(file)
        if len(known) == 32:
            return known.decode("ascii", "replace")
        summed = _read(file)
        with suppress(OSError):
            saved.truncate(0)
            saved.write(summed.encode())
        return summed


def _read(file: Path) -> str:
    state, buffer = xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb", buffering=0) as source:
        while count := source.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest()
