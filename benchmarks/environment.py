"""The peers' environment. It takes 2 GB, and is kept between runs in kvtier/peers under the user's cache directory."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
VLLM = "0.36.0"

_RECIPE = hashlib.sha256(REQUIREMENTS.read_bytes() + f"{VLLM} {sys.version}".encode()).hexdigest()[:12]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvtier")
HOME = CACHE / "peers" / _RECIPE
VLLM_EXTENSION, VLLM_TIER = "vllm/fs_io_C.abi3.so", "vllm/v1/kv_offload/tiering/fs/"

_PYTHON = HOME / "venv/bin/python"
_UNUSED_LIBRARIES = ("torch.so", "torch_cpu.so", "torch_cuda.so", "c10.so", "c10_cuda.so", "nvrtc.so.13")
_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "NIXL_TELEMETRY_ENABLE": "n",
    "OTEL_SDK_DISABLED": "true",
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "NIXL_LOG_LEVEL": "ERROR",
    "SGLANG_CACHE_DIR": str(HOME / "cache"),
    "PYTHONPATH": str(ROOT),  # this checkout's kvtier, whichever one is installed
    "PYTHONSAFEPATH": "1",
}
# These would redirect a contender, or make it call out.
_DROPPED_PREFIXES = ("KVTIER_", "LMCACHE_", "NIXL_", "OTEL_", "SGLANG_", "VLLM_")


def variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED_PREFIXES)} | _VARIABLES


def python_with_peers() -> Path:
    """Install the peers unless that has been done, and return their interpreter."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (HOME / "ready").exists():
            print(f"Installing the peers in {HOME} ...", file=sys.stderr, flush=True)
            venv.create(HOME / "venv", with_pip=True, clear=True)
            _pip("install", "--constraint", REQUIREMENTS, "torch")  # a CUDA build does not load without its libraries
            _pip("install", "--no-deps", "--requirement", REQUIREMENTS)
            _unpack_vllm()
            (HOME / "ready").touch()
    return _PYTHON


def _pip(*arguments: str | Path) -> None:
    subprocess.run([_PYTHON, "-m", "pip", *arguments, "--quiet", "--disable-pip-version-check"], check=True)


def _unpack_vllm() -> None:
    """Take only the fs tier. Its extension lists CUDA libraries, but uses none of their symbols."""
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        _pip("download", "--no-deps", "--only-binary", ":all:", "--dest", folder, f"vllm=={VLLM}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            wheel.extractall(HOME, [name for name in wheel.namelist() if name.startswith((VLLM_EXTENSION, VLLM_TIER))])
    for name in _UNUSED_LIBRARIES:
        command = [_PYTHON.with_name("patchelf"), "--remove-needed", f"lib{name}", HOME / VLLM_EXTENSION]
        subprocess.run(command, check=True)
