"""Naming the contents of LoRA adapters, which vLLM's hashes do not cover. Nothing here imports vLLM."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvtier.integrations import weights

log = logging.getLogger("kvtier")


class Adapter:
    """The files of one LoRA adapter, from when the engine first heard of their path.

    The workers read them at some later time, and perhaps again. So once they have changed, nothing tells which contents
    a row was computed with, and the adapter's rows are no longer shared.
    """

    def __init__(self, path: str, *, is_3d: bool = False) -> None:
        self.path, self.is_3d = path, is_3d
        """`is_3d` says how the files lay out a mixture of experts."""
        self.is_mixed = False
        """Whether its requests may have run with other weights. vLLM's own tiers keep that KV, so this lasts."""
        self._named = self._loaded = _signature(path)  # the files when they were last named, and last loaded
        self.name: bytes | None = None
        """What stands for the adapter in keys, as of the latest `read_name`."""

    def read_name(self) -> bytes:
        """Bring `name` up to date. This may read the files, so it must not run on the scheduler's thread."""
        if self.name is None:
            summed = weights.checksum([file for file, *_ in self._named]) if self._named else os.urandom(16)
            self.name = self.name or summed + (b"3d" if self.is_3d else b"")
        if (now := _signature(self.path)) != self._named:
            self._named, self.name = now, os.urandom(16)
        return self.name

    def mix(self) -> None:
        if not self.is_mixed:
            log.warning("Requests for %r may run with other weights, so they are no longer cached.", self.path)
        self.is_mixed, self.name = True, os.urandom(16)

    def reload(self) -> bool:
        """Learn that the workers are about to read the files. Return whether those differ from the last time."""
        before, self._loaded = self._loaded, _signature(self.path)
        if before != self._loaded:
            self._named, self.name = self._loaded, os.urandom(16)
        return before != self._loaded


class Adapters:
    """The adapters that an engine has heard of.

    vLLM's hashes go by an adapter's path, but its workers by the id. So while requests name one id with two paths,
    each may be computed with the other's weights. Both adapters are then mixed.
    """

    def __init__(self, is_in_use: Callable[[Adapter], bool]) -> None:
        """`is_in_use` tells whether an open request has an adapter."""
        self.by_path: dict[str, Adapter] = {}
        self._by_id: dict[int, Adapter] = {}
        self._is_in_use = is_in_use

    def of(self, lora: Any, *, replaces: bool = False) -> Adapter:
        """Return a `LoRARequest`'s adapter. `replaces` says that the workers load it now, in place of its id's last."""
        if (adapter := self.by_path.get(lora.lora_path)) is None:
            adapter = self.by_path[lora.lora_path] = Adapter(lora.lora_path, is_3d=lora.is_3d_lora_weight)
        last, self._by_id[lora.lora_int_id] = self._by_id.get(lora.lora_int_id, adapter), adapter
        if adapter.is_3d != lora.is_3d_lora_weight:
            adapter.mix()
        if last is not adapter and (not replaces or self._is_in_use(last)):
            last.mix()
            adapter.mix()
        return adapter


def _signature(path: str) -> list[tuple[Path, int, int, int]]:
    """Return a model's files, each with numbers that change whenever it does."""
    try:
        found = [(file, file.stat()) for file in weights.model_files(weights.folder_of(path, None, None))]
    except OSError:
        return []
    return [(file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in found]
