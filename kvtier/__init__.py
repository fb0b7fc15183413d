"""An LLM's KV cache in GPU memory, pinned host RAM and NVMe flash, behind one awaitable get and put."""

from kvtier.blocking import BlockingBlockCache, BlockingKVCache
from kvtier.engine.blocks import BlockCache, BlockHit, StoredBlocks
from kvtier.errors import KVTierError, Reason
from kvtier.kvcache.cache import Hit, KVCache, Stored
from kvtier.kvcache.paged import Paged
from kvtier.kvcache.spec import KVSpec
from kvtier.settings import Settings

__version__ = "0.1.0"

__all__ = [
    "BlockCache",
    "BlockHit",
    "BlockingBlockCache",
    "BlockingKVCache",
    "Hit",
    "KVCache",
    "KVSpec",
    "KVTierError",
    "Paged",
    "Reason",
    "Settings",
    "Stored",
    "StoredBlocks",
]
