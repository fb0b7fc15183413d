"""From SGLang's extra config to kvtier's settings, and from a settings file to SGLang's flags."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kvtier import HostSettings, KVTierError, Settings

_KEYS = ("kvtier", "kvtier_weights")
_PAGE_TOKENS = 64
_HEADS_IN_RAM = 4
_MIN_HOST_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class BackendConfig:
    """kvtier's part of SGLang's `--hicache-storage-backend-extra-config`."""

    settings: Settings
    weights: str | None
    """The operator's name for the weights, in place of their checksums."""

    @classmethod
    def read(cls, extra: Mapping[str, Any]) -> Self:
        if unknown := [key for key in extra if key.lower().startswith("kvtier") and key not in _KEYS]:
            raise KVTierError(f"The extra config has the key {unknown[0]!r}. kvtier's are {' and '.join(_KEYS)}.")
        weights = extra.get("kvtier_weights")
        if weights is not None and not (isinstance(weights, str) and weights):
            raise KVTierError(f"kvtier_weights must be a name for the model's weights, not {weights!r}.")
        return cls(_settings(extra.get("kvtier")), weights)

    @property
    def min_tokens(self) -> int:
        """The shortest prefix that every tier admits."""
        return max((tier.min_prefix_tokens for tier in _persistent_tiers(self.settings)), default=0)

    def for_rank(self, rank: int, ranks: int, page_tokens: int, page_bytes: int) -> Settings:
        """Return one rank's settings. `worker` in the file stands for the whole server, so its ranks subdivide it."""
        settings, min_tokens = self.settings, self.min_tokens
        server = settings.worker
        worker = server.model_copy(update={"rank": server.rank * ranks + rank, "count": server.count * ranks})
        host = settings.host
        # SGLang offers a page only once, so a page that is not admitted yet must wait in RAM for its prefix to grow.
        if host is None and (min_tokens or not all(tier.admit_decode for tier in _persistent_tiers(settings))):
            heads_bytes = _HEADS_IN_RAM * min_tokens // page_tokens * page_bytes
            host = HostSettings(capacity=max(heads_bytes, _MIN_HOST_BYTES))
        return settings.model_copy(update={"chunk_tokens": page_tokens, "worker": worker, "host": host})


def flags(path: Path) -> list[str]:
    settings = _settings(path)
    if not _persistent_tiers(settings):
        raise KVTierError(f"{path} names no store. Set ssd.path and ssd.capacity, or shared.url.")
    extra = {
        "backend_name": "kvtier",
        "module_path": __package__,
        "class_name": "KVTierStorage",
        "interface_v1": 1,
        "hicache_storage_pass_prefix_keys": True,
        "kvtier": os.path.abspath(path.expanduser()),
    }
    page_tokens = settings.chunk_tokens if "chunk_tokens" in settings.model_fields_set else _PAGE_TOKENS
    return [
        *("--enable-hierarchical-cache", "--page-size", str(page_tokens)),
        *(("--hicache-host-memory-mode", "buffer_only") if settings.host else ()),
        *("--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config", json.dumps(extra)),
    ]


def _persistent_tiers(settings: Settings) -> list[Any]:
    return [tier for tier in (settings.ssd, settings.shared) if tier is not None]


def _settings(given: object) -> Settings:
    if not isinstance(given, str | Path | Mapping | None):
        raise KVTierError(f"The extra config's kvtier must be a mapping of settings or a file's path, not {given!r}.")
    settings = Settings.from_config({} if given is None else given)
    if settings.hbm is not None:
        raise KVTierError("kvtier's settings have hbm, but SGLang keeps GPU memory for itself. Leave hbm out.")
    if given is None and not _persistent_tiers(settings):
        raise KVTierError("The extra config needs the key kvtier, with kvtier's settings or the path of their file.")
    return settings
