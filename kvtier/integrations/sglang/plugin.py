"""Hooks that tell the backend what SGLang's storage calls do not: tenant, phase, and that weights were updated.

SGLang loads this from an entry point, whether or not kvtier is its backend. The hooks only watch.
"""

import logging
from typing import Any

from kvtier.integrations.sglang.recent import Recent

_CHECKPOINT = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache.checkpoint_into_tree"
_FLUSH = "sglang.srt.managers.scheduler.Scheduler.flush_cache"
_WEIGHT_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

log = logging.getLogger("kvtier")


class Notes:
    """The scheduler's thread writes, and the backup thread reads."""

    def __init__(self) -> None:
        self.backends = 0
        self.weight_updates = 0
        self.holds_old_pages = False
        self.tenants: Recent[str] = Recent()
        """By the key of a chain's first page, which its salt makes its own."""
        self.decoded: Recent[bool] = Recent()
        self.has_failed = False


NOTES = Notes()


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_CHECKPOINT, _before_checkpoint, HookType.BEFORE)
    # Every kind of update passes through the first, except one that writes into the weights during a session.
    for method in ("_observe_weight_load", "end_weight_update"):
        HookRegistry.register(f"{_WEIGHT_UPDATER}.{method}", _before_weight_update, HookType.BEFORE)
    HookRegistry.register(_FLUSH, _after_flush, HookType.AFTER)


def _before_weight_update(*_: Any, **__: Any) -> None:
    NOTES.weight_updates += 1
    NOTES.holds_old_pages = True


def _after_flush(flushed: bool, *_: Any, **__: Any) -> None:
    """Until now, SGLang may have offered pages that the old weights computed."""
    if flushed and NOTES.holds_old_pages:
        NOTES.weight_updates += 1
        NOTES.holds_old_pages = False


def _before_checkpoint(*arguments: Any, **options: Any) -> None:
    if NOTES.backends and not NOTES.has_failed:
        try:
            _note_request(arguments[0], arguments[1], options["up_to"])
        except Exception:
            NOTES.has_failed = True
            log.exception("kvtier's plug-in does not fit this SGLang. Pages get no tenant or phase from now on.")


def _note_request(tree: Any, request: Any, up_to: int) -> None:
    """A request's pages are about to enter SGLang's tree, from which they go to storage."""
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    page_tokens, bigram = tree.page_size, tree.tree_core.is_eagle
    pages, prompt_pages = (up_to - bigram) // page_tokens, (len(request.origin_input_ids) - bigram) // page_tokens
    tenant = getattr(request, "_user_cache_salt", request.cache_salt)
    if pages <= prompt_pages:
        pages = min(pages, bool(tenant))  # only the first page is needed, if that
    if pages <= 0:
        return
    tokens = request.full_untruncated_fill_ids[: pages * page_tokens + bigram]
    if hasattr(RadixKey, "from_req"):
        key = RadixKey.from_req(request, tokens, is_bigram=bigram)
    else:
        key = RadixKey(tokens, request.extra_key, is_bigram=bigram, cache_salt=request.cache_salt)
    names = get_storage_hash_str(key, page_size=page_tokens)
    if tenant:
        NOTES.tenants.note(names[:1], tenant)
    NOTES.decoded.note(names[prompt_pages:], True)
