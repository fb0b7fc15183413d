"""Every disk store that is measured, with the settings that are tried for it. Only what is run is imported."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.contenders.base import Room, Store
from benchmarks.memory import Arena
from benchmarks.plan import Plan
from kvtier.settings.units import MIB

ZERO_COPY, DEFAULT, UNBOUNDED, FIO = "kvtier zero_copy", "kvtier default", "kvtier bounds lifted", "fio"
LIBRARIES = ("LMCache raw block", "LMCache fs_native", "LMCache", "vLLM fs", "SGLang fast_file")
"""The families that "the best" is taken from. NIXL and fio keep no index, so they are references."""


class Variant(NamedTuple):
    store: str
    options: dict[str, Any]
    suites: tuple[str, ...] = ("throughput", "latency", "node")

    def open(self, directory: Path, arena: Arena, room: Room) -> Store:
        return self.load()(directory, arena, room, **self.options)

    def load(self) -> Callable[..., Store]:
        module, name = self.store.split(".")
        return getattr(import_module(f"{__name__}.{module}"), name)


_ALONE, _BESIDE_BULK = ("throughput",), ("latency",)
_OWN = {
    ZERO_COPY: Variant("own.KVTier", {"zero_copy": True}),
    DEFAULT: Variant("own.KVTier", {"zero_copy": False}),
    "kvtier encrypted": Variant("own.KVTier", {"zero_copy": False, "encrypted": True}, _ALONE),
    UNBOUNDED: Variant("own.Unbounded", {"zero_copy": True}, _BESIDE_BULK),
}
_PEERS = {
    "LMCache raw block: L2 adapter": Variant("lmcache_l2.RawBlock", {}, _ALONE),
    "LMCache raw block: 64 loaders, 1 storer": Variant(
        "lmcache_l2.RawBlock", {"num_load_workers": 64, "num_store_workers": 1}, _BESIDE_BULK
    ),
    "LMCache raw block: in-process plug-in": Variant("lmcache_local.RawBlockPlugin", {}, _ALONE),
    "LMCache fs_native: default workers": Variant("lmcache_l2.FsNative", {}, _ALONE),
    "LMCache fs_native: 16 workers": Variant(
        "lmcache_l2.FsNative", {"num_workers": 16, "num_read_workers": 16}, _ALONE
    ),
    "LMCache fs_native: 8 MiB of reads in flight": Variant(
        "lmcache_l2.FsNative", {"num_workers": 16, "read_max_bytes_in_flight": 8 * MIB}, _BESIDE_BULK
    ),
    "vLLM fs: 1 job": Variant("vllm_fs.FsTier", {"jobs": 1}, (*_BESIDE_BULK, "node")),
    "vLLM fs: 4 jobs": Variant("vllm_fs.FsTier", {"jobs": 4}),
    "vLLM fs: 16 jobs": Variant("vllm_fs.FsTier", {"jobs": 16}),
    "SGLang fast_file: 4 readers": Variant("sglang_file.FastFile", {"read_workers": 4}, (*_ALONE, "node")),
    "SGLang fast_file: 16 readers": Variant("sglang_file.FastFile", {"read_workers": 16}),
    "NIXL": Variant("nixl_posix.Posix", {}, _ALONE),
}


def variants(plan: Plan, suite: str) -> dict[str, Variant]:
    """Return those that the plan wants, imported already, so that no round pays for that."""
    known = _OWN | _PEERS if plan.peers else _OWN
    chosen = {
        name: variant for name, variant in known.items() if suite in variant.suites and plan.wants_contender(name)
    }
    for variant in chosen.values():
        with suppress(Exception):  # it fails again when it is run, and is reported there
            variant.load()
    return chosen
