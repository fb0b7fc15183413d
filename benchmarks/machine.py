"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import re
import ssl
import subprocess
from datetime import UTC, datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import kvtier
from benchmarks import environment, release
from benchmarks.contenders import fio, fleet
from benchmarks.plan import Plan
from kvtier.settings.units import format_size

_PEERS = {"LMCache": "lmcache", "SGLang": "sglang", "NIXL": "nixl-cu12"}


def describe(plan: Plan) -> dict[str, Any]:
    if Path(kvtier.__file__).parents[1].resolve() != environment.ROOT.resolve():
        raise RuntimeError(f"kvtier was imported from {kvtier.__file__}, which is not in this checkout.")
    versions = {
        "kvtier": kvtier.__version__,
        "commit": _output("git", "-C", environment.ROOT, "describe", "--always", "--dirty"),
        "the release": release.COMMIT if release.is_built() else "left out, since it could not be built",
        "Python": platform.python_version(),
        "OpenSSL": ssl.OPENSSL_VERSION.split()[1],
        "fio": fio.version(),
    }
    if plan.peers:
        versions |= {name: metadata.version(package) for name, package in _PEERS.items()} | {"vLLM": environment.VLLM}
    if "shared" in plan.suites:
        versions["Valkey"] = fleet.server_version() or "left out. `make bench-shared` installs it"
    hardware = {
        "CPU": _found(r"model name\s*: (.*)", "/proc/cpuinfo") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "RAM": format_size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
        "Linux": platform.release(),
        "huge pages": _found(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled"),
        "disk": _output("findmnt", "--noheadings", "--output", "FSTYPE,SOURCE", "--target", plan.parent),
        "load at the start": round(os.getloadavg()[0], 1),
    }
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return {"date": date, "versions": versions, "native": _has_native(), "hardware": hardware}


def _has_native() -> bool:
    try:
        import_module("kvtier._native")
    except ImportError:
        return False
    return True


def _found(pattern: str, path: str) -> str | None:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match and match[1]


def _output(*command: str | Path) -> str | None:
    try:
        return " ".join(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split())
    except (OSError, subprocess.CalledProcessError):
        return None
