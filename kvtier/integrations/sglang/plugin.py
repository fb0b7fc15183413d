"""Hooks that tell the backend what SGLang's storage calls do not: tenant, adapter, phase and updates of weights.

SGLang loads this from an entry point, whether or not kvtier is its backend. The hooks only watch, except that one makes
SGLang report a clear that failed.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

from kvtier.integrations.sglang.recent import RecentMap

_TREE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
_BUFFER = "sglang.srt.mem_cache.buffer_mode.pipeline.BufferModePipeline"
_DECODE_OFFLOAD = "sglang.srt.disaggregation.decode_kvcache_offload_manager.DecodeKVCacheOffloadManager"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_WEIGHT_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_ADAPTER_ID_LENGTH = 32
_DERIVED_SALT = "sglang-mm-"  # for a prompt with media, SGLang makes a salt of its own out of the caller's

log = logging.getLogger("kvtier")


class HookState:
    """What the hooks have seen in this process. SGLang's scheduler thread writes it, and its backup thread reads it."""

    def __init__(self) -> None:
        self.backends = 0
        self.weight_updates = 0
        self.holds_old_pages = False
        self.has_tenants = False
        self.offered: RecentMap[str] = RecentMap()
        """The tenant, or "" for none, of each page that SGLang has queued for storage."""
        self.tenants: RecentMap[str] = RecentMap()
        """Tenants by the key of a chain's first page, which no two salts share, and by a salt that SGLang derived."""
        self.adapter_names: dict[str, str] = {}
        """By SGLang's id. One that is unloaded stays, since its pages may still be offered."""
        self.adapters: RecentMap[str] = RecentMap()
        """The adapter of each page that has one, and that SGLang has queued for storage."""
        self.decoded: RecentMap[bool] = RecentMap()
        self.has_failed = False
        self.clear_failed = False

    def tenant_of(self, page: str, first_page: str) -> str | None:
        """Return a page's tenant: "" if it has none, or None if it may have one that is not known."""
        if (tenant := self.offered.get(page)) is not None:
            return tenant
        return self.tenants.get(first_page) or (None if self.has_tenants else "")


HOOK_STATE = HookState()


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_TREE}.checkpoint_into_tree", _before_checkpoint, HookType.BEFORE)
    HookRegistry.register(f"{_TREE}.write_backup_storage", _before_write_from_tree, HookType.BEFORE)
    HookRegistry.register(f"{_BUFFER}.finish_backup_ack", _before_write_from_buffer, HookType.BEFORE)
    HookRegistry.register(f"{_DECODE_OFFLOAD}._compute_prefix_hash", _after_naming_decoded_pages, HookType.AFTER)
    # Every update calls `_observe_weight_load`, except one that writes into the weights until `end_weight_update`.
    for method in ("_observe_weight_load", "end_weight_update"):
        HookRegistry.register(f"{_WEIGHT_UPDATER}.{method}", _before_weight_update, HookType.BEFORE)
    for method in ("load_lora_adapter", "load_lora_adapter_from_tensors"):
        HookRegistry.register(f"{_SCHEDULER}.{method}", _before_loading_adapter, HookType.BEFORE)
    HookRegistry.register(f"{_SCHEDULER}.flush_cache", _after_flush, HookType.AFTER)
    HookRegistry.register(f"{_SCHEDULER}.clear_hicache_storage_wrapped", _after_clear, HookType.AFTER)


def _before_weight_update(*_: Any, **__: Any) -> None:
    HOOK_STATE.weight_updates += 1
    HOOK_STATE.holds_old_pages = True


def _before_loading_adapter(_scheduler: Any, recv_req: Any = None, *_: Any, **__: Any) -> None:
    """Note an adapter's name even without a backend, since one may be attached later."""
    with suppress(AttributeError):
        HOOK_STATE.adapter_names[recv_req.lora_id] = recv_req.lora_name


def _after_flush(flushed: bool, *_: Any, **__: Any) -> None:
    """Change the keys once more: up to this flush, SGLang may have offered pages that the old weights computed."""
    if flushed and HOOK_STATE.holds_old_pages:
        HOOK_STATE.weight_updates += 1
        HOOK_STATE.holds_old_pages = False


def _after_clear(reply: Any, *_: Any, **__: Any) -> Any:
    """Report a failed clear. SGLang's scheduler replies with success whatever its backend did."""
    failed, HOOK_STATE.clear_failed = HOOK_STATE.clear_failed, False
    return type(reply)(success=False) if failed else reply


def _guarded(hook: Callable[..., None]) -> Callable[..., None]:
    """Run a hook only while kvtier is the backend, and never let it stop the scheduler."""

    @wraps(hook)
    def guarded(*arguments: Any, **options: Any) -> None:
        try:
            if HOOK_STATE.backends:
                hook(*arguments, **options)
        except Exception:
            if not HOOK_STATE.has_failed:
                log.exception("kvtier's plug-in does not fit this SGLang, so it may not know a page's tenant or phase.")
            HOOK_STATE.has_failed = True

    return guarded


@_guarded
def _before_checkpoint(tree: Any, request: Any, *, up_to: int, **_: Any) -> None:
    _note_request(tree, request, up_to)


@_guarded
def _before_write_from_tree(tree: Any, node_id: Any) -> None:
    """Read the tenant of pages that are being offered from SGLang's tree, which keeps their salt as long as them."""
    extra_key, salt = tree.tree_core.prefetch_anchor_info(node_id)
    _note_offer(pages := tree.tree_core.get_hash_values(node_id), salt)
    _note_adapter(pages, extra_key)


@_guarded
def _before_write_from_buffer(pipeline: Any, ack_id: int) -> None:
    node = pipeline.ongoing_write_through[ack_id].intent.snapshot
    _note_offer(node.hash_values, node.key.cache_salt)
    _note_adapter(node.hash_values, node.key.extra_key)


@_guarded
def _after_naming_decoded_pages(pages: list[str], _manager: Any, request: Any, *_: Any, **__: Any) -> None:
    """Record the tenant on a decode-only server, which writes a request's pages without a tree."""
    HOOK_STATE.offered.set(pages, _tenant(request) or "")
    _note_adapter(pages, request.extra_key)


def _tenant(request: Any) -> str | None:
    tenant: str | None = getattr(request, "_user_cache_salt", request.cache_salt)
    return tenant


def _note_offer(pages: Sequence[str], salt: str | None) -> None:
    tenant = HOOK_STATE.tenants.get(salt) if salt and salt.startswith(_DERIVED_SALT) else salt or ""
    HOOK_STATE.has_tenants |= tenant != ""
    if tenant is not None:
        HOOK_STATE.offered.set(pages, tenant)


def _note_adapter(pages: Sequence[str], extra_key: str | None) -> None:
    """SGLang appends an adapter's id to the request's own extra key, and may append more after a bar."""
    for part in reversed(extra_key.split("|")) if extra_key else ():
        if (name := HOOK_STATE.adapter_names.get(part[-_ADAPTER_ID_LENGTH:])) is not None:
            return HOOK_STATE.adapters.set(pages, name)
    return None


def _note_request(tree: Any, request: Any, up_to: int) -> None:
    """Record a request's tenant and decode pages as they enter SGLang's tree, from which they go to storage."""
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    tenant = _tenant(request)
    HOOK_STATE.has_tenants |= bool(tenant)
    if request.cache_salt and request.cache_salt.startswith(_DERIVED_SALT):
        HOOK_STATE.tenants.set([request.cache_salt], tenant or "")
    page_tokens, bigram = tree.page_size, tree.tree_core.is_eagle
    pages, prompt_pages = (up_to - bigram) // page_tokens, (len(request.origin_input_ids) - bigram) // page_tokens
    if pages <= prompt_pages:
        pages = min(pages, bool(tenant))  # without decode pages, only a tenant's first page matters
    if pages <= 0:
        return
    tokens = request.full_untruncated_fill_ids[: pages * page_tokens + bigram]
    if hasattr(RadixKey, "from_req"):
        key = RadixKey.from_req(request, tokens, is_bigram=bigram)
    else:
        key = RadixKey(tokens, request.extra_key, is_bigram=bigram, cache_salt=request.cache_salt)
    names = get_storage_hash_str(key, page_size=page_tokens)
    if tenant:
        HOOK_STATE.tenants.set(names[:1], tenant)
    HOOK_STATE.decoded.set(names[prompt_pages:], True)
