"""An LLM's KV cache in GPU memory, pinned host RAM and NVMe flash, behind one awaitable get and put."""

from kvtier.blocking import BlockingBlockCache, BlockingBlockRequest, BlockingKVCache, BlockingRequest
from kvtier.engine.blocks import BlockCache, BlockHit, BlockRequest, StoredBlocks
from kvtier.engine.loads import Explanation
from kvtier.errors import KVTierError, Overloaded, Reason
from kvtier.kvcache.cache import KVCache
from kvtier.kvcache.calls import Hit, Stored
from kvtier.kvcache.paged import Paged
from kvtier.kvcache.request import Request
from kvtier.kvcache.spec import KVSpec
from kvtier.settings import Settings

__version__ = "0.1.0"

__all__ = [
    "BlockCache",
    "BlockHit",
    "BlockRequest",
    "BlockingBlockCache",
    "BlockingBlockRequest",
    "BlockingKVCache",
    "BlockingRequest",
    "Explanation",
    "Hit",
    "KVCache",
    "KVSpec",
    "KVTierError",
    "Overloaded",
    "Paged",
    "Reason",
    "Request",
    "Settings",
    "Stored",
    "StoredBlocks",
]
