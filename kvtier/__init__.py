"""An LLM's KV cache in GPU memory, pinned host RAM and NVMe flash, behind one awaitable get and put."""

from kvtier.api.block_cache import BlockCache
from kvtier.api.block_request import BlockRequest
from kvtier.api.blocking import BlockingBlockCache, BlockingBlockRequest, BlockingKVCache, BlockingRequest
from kvtier.api.eviction_order import EvictionOrder
from kvtier.api.kv_cache import KVCache
from kvtier.api.kv_request import Request
from kvtier.api.pool.pool import BlockingPool, Pool
from kvtier.api.pool.request import PoolRequest
from kvtier.api.pool.tracker import Progress
from kvtier.api.regions import Regions
from kvtier.api.results import BlockHit, Hit, Stored, StoredBlocks
from kvtier.engine.events import BlockEvent
from kvtier.engine.explain import Explanation
from kvtier.errors import KVTierError, Overloaded, Reason
from kvtier.keys import digest
from kvtier.settings import HostSettings, Settings
from kvtier.tensors.paged import Paged
from kvtier.tensors.spec import KVSpec, Part

__version__ = "0.1.0"

__all__ = [
    "BlockCache",
    "BlockEvent",
    "BlockHit",
    "BlockRequest",
    "BlockingBlockCache",
    "BlockingBlockRequest",
    "BlockingKVCache",
    "BlockingPool",
    "BlockingRequest",
    "EvictionOrder",
    "Explanation",
    "Hit",
    "HostSettings",
    "KVCache",
    "KVSpec",
    "KVTierError",
    "Overloaded",
    "Paged",
    "Part",
    "Pool",
    "PoolRequest",
    "Progress",
    "Reason",
    "Regions",
    "Request",
    "Settings",
    "Stored",
    "StoredBlocks",
    "digest",
]
