"""Every disk store that is measured, with the settings that are tried for it. Only what is run is imported."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import release
from benchmarks.contenders.base import Room, Store
from benchmarks.memory import Arena
from benchmarks.plan import Plan
from kvtier.settings.units import MIB

ZERO_COPY, DEFAULT, UNBOUNDED, FIO = "kvtier zero_copy", "kvtier default", "kvtier bounds lifted", "fio"
ENCRYPTED, RELEASE = "kvtier encrypted", "kvtier released"
LIBRARIES = ("LMCache raw block", "LMCache fs_native", "LMCache", "vLLM fs", "SGLang fast_file")
"""The families that "the best" is taken from. NIXL and fio keep no index, so they are references."""


class Variant(NamedTuple):
    store: str
    options: dict[str, Any]
    suites: tuple[str, ...]

    def open(self, directory: Path, arena: Arena, room: Room) -> Store:
        return self.load()(directory, arena, room, **self.options)

    def load(self) -> Callable[..., Store]:
        if self.options.get("released"):
            release.load()
        module, name = self.store.split(".")
        return getattr(import_module(f"{__name__}.{module}"), name)


_ALONE, _IN_SHORT_CALLS = ("throughput", "first", "real"), ("short", "steady")
_OWN_SUITES = "throughput", "first", "latency", *_IN_SHORT_CALLS
_OWN = {
    ZERO_COPY: Variant("own.KVTier", {"zero_copy": True}, (*_OWN_SUITES, "node")),
    DEFAULT: Variant("own.KVTier", {}, (*_OWN_SUITES, "node")),
    ENCRYPTED: Variant("own.KVTier", {"encrypted": True}, ("throughput",)),
    UNBOUNDED: Variant("own.Unbounded", {"zero_copy": True}, ("latency",)),
    **{
        f"kvtier compression {mode}": Variant("own.KVTier", {"compression": mode, "dtype": "bfloat16"}, ("real",))
        for mode in ("auto", "on", "off")
    },
}
_RELEASED = {RELEASE: Variant("own.KVTier", {"released": True}, (*_OWN_SUITES, "real"))}
_PEERS = {
    "LMCache raw block: L2 adapter": Variant("lmcache_l2.RawBlock", {}, (*_ALONE, *_IN_SHORT_CALLS)),
    "LMCache raw block: 64 loaders, 1 storer": Variant(
        "lmcache_l2.RawBlock", {"num_load_workers": 64, "num_store_workers": 1}, ("latency",)
    ),
    "LMCache raw block: in-process plug-in": Variant("lmcache_local.RawBlockPlugin", {}, (*_ALONE, *_IN_SHORT_CALLS)),
    "LMCache fs_native: default workers": Variant("lmcache_l2.FsNative", {}, (*_ALONE, *_IN_SHORT_CALLS)),
    "LMCache fs_native: 16 workers": Variant(
        "lmcache_l2.FsNative", {"num_workers": 16, "num_read_workers": 16}, _ALONE
    ),
    "LMCache fs_native: 8 MiB of reads in flight": Variant(
        "lmcache_l2.FsNative", {"num_workers": 16, "read_max_bytes_in_flight": 8 * MIB}, ("latency",)
    ),
    "vLLM fs: 1 job": Variant("vllm_fs.FsTier", {"jobs": 1}, ("latency", "node", *_IN_SHORT_CALLS)),
    "vLLM fs: 4 jobs": Variant("vllm_fs.FsTier", {"jobs": 4}, (*_ALONE, "latency", "node", *_IN_SHORT_CALLS)),
    "vLLM fs: 16 jobs": Variant("vllm_fs.FsTier", {"jobs": 16}, (*_ALONE, "latency", "node")),
    "SGLang fast_file: 4 readers": Variant(
        "sglang_file.FastFile", {"read_workers": 4}, (*_ALONE, "node", *_IN_SHORT_CALLS)
    ),
    "SGLang fast_file: 16 readers": Variant(
        "sglang_file.FastFile", {"read_workers": 16}, ("throughput", "latency", "node")
    ),
    "NIXL": Variant("nixl_posix.Posix", {}, ("throughput",)),
}


def variants(plan: Plan, suite: str) -> dict[str, Variant]:
    """Return those that the plan wants, imported already, so that no round pays for that."""
    known = _OWN | (_RELEASED if release.is_built() else {}) | (_PEERS if plan.peers else {})
    chosen = {
        name: variant for name, variant in known.items() if suite in variant.suites and plan.wants_contender(name)
    }
    for variant in chosen.values():
        with suppress(Exception):  # it fails again when it is run, and is reported there
            variant.load()
    return chosen
