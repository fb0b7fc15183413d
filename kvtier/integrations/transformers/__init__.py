"""A tiered prefix cache for transformers' `generate()`.

with PrefixCache(model, settings) as prefixes:
    output = prefixes.generate(input_ids, max_new_tokens=64)
"""

from contextlib import nullcontext
from typing import Any, Self, SupportsIndex

import torch

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("This needs transformers. Install kvtier with its extra: kvtier[transformers].") from error

from kvtier import BlockingKVCache, Hit, KVTierError, Reason, Settings, Stored
from kvtier.integrations.transformers.hooks import refusing_hooks_that_edit
from kvtier.integrations.transformers.layout import KVLayout
from kvtier.integrations.transformers.models import model_name
from kvtier.integrations.transformers.options import checked_options
from kvtier.integrations.transformers.probe import inspect_model
from kvtier.integrations.transformers.state import ModelState, StateReader
from kvtier.integrations.transformers.watched_cache import WatchedCache

__all__ = ["PrefixCache"]

_MAX_SETUPS = 1024


class PrefixCache:
    """A cache of one transformers model's prefixes. It is open as soon as it is created.

    A model whose KV cannot be restored exactly is refused, with the reason. So is any call after the weights change.
    The weights are identified by a hash, for which they pass through host memory once. To avoid that, give a
    `revision`, and change it whenever the weights change.
    """

    def __init__(self, model: Any, settings: Settings | None = None, *, revision: str | None = None) -> None:
        self.model = model
        self._layout: KVLayout = inspect_model(model)
        self._reader = StateReader(model)
        self._initial = self._reader.read()
        self._inspected = {self._initial.setup}
        spec = self._layout.spec(model_name(model), self._reader.name(self._initial, revision))
        self.cache = BlockingKVCache(spec, settings)
        self.last_hit: Hit | None = None
        """What the latest `restore` or `generate` found, without its tensor."""

    def generate(
        self, input_ids: torch.Tensor, *, tenant: str | None = None, adapter: str | bytes | None = None, **options: Any
    ) -> Any:
        """Return what `model.generate` does, computing only the tokens that are not cached, and store the rest."""
        tokens = self._tokens(input_ids, adapter)
        used, state = checked_options(self.model, tokens, options), self._state()
        key_options = self._key_options(state, tenant, adapter)
        past = self._load(tokens, state, key_options)
        rows = max(used.get(name) or 1 for name in ("num_beams", "num_return_sequences"))
        if rows > 1:  # `generate` repeats the prompt for each, but not the cache
            past.batch_repeat_interleave(rows)
        with refusing_hooks_that_edit(self._reader.core) if adapter is None else nullcontext():
            output = self.model.generate(input_ids, cache=past, **options)
        past.model_states.add(self._reader.read())
        if past.model_states != {state}:  # a callback or another thread changed the model meanwhile
            return output
        kv, sequences = self._layout.read(past), output if isinstance(output, torch.Tensor) else output.sequences
        stored = self.cache.put(tokens, kv, **key_options)
        # With several beams or samples, the cache's first row need not be the first answer's.
        if stored.reason in (None, Reason.PARTIAL_CHUNK) and rows == 1:
            self.cache.put(sequences[0], kv, start=stored.tokens, phase="decode", **key_options)
        return output

    def restore(self, input_ids: torch.Tensor, *, tenant: str | None = None, adapter: str | bytes | None = None) -> Any:
        """Return a `DynamicCache` with the longest prefix that is cached.

        The last token is always left out: given the whole prompt, `generate` would run all of it again.
        """
        tokens, state = self._tokens(input_ids, adapter), self._state()
        past = self._load(tokens, state, self._key_options(state, tenant, adapter))
        past.watch(self._reader.read)
        past.adapter, past.prompt_tokens = adapter, len(tokens)
        return past

    def save(
        self,
        input_ids: torch.Tensor,
        past: Any,
        *,
        stop: int | None = None,
        tenant: str | None = None,
        adapter: str | bytes | None = None,
    ) -> Stored:
        """Store what a `DynamicCache` holds of these tokens, up to `stop`."""
        tokens, state = self._tokens(input_ids, adapter), self._state()
        kv, prompt_tokens = self._layout.read(past), 0
        if isinstance(past, WatchedCache):
            if past.model_states != {state}:
                raise KVTierError(
                    "The model changed while this cache was in use: its weights, its adapters, its settings or "
                    "autocast. Keep them the same from restore to save."
                )
            if past.adapter != adapter:
                raise KVTierError("This cache was restored with another adapter=. Pass the same one to save.")
            prompt_tokens = past.prompt_tokens
        if (rows := len(past.layers[0].keys)) > 1 and len(tokens) > prompt_tokens and not _ends_by(stop, prompt_tokens):
            raise KVTierError(
                f"The cache has {rows} rows, and nothing says which of them holds these tokens. Save only the prompt "
                "that was restored, or keep one row with batch_select_indices."
            )
        return self.cache.put(tokens, kv, stop=stop, **self._key_options(state, tenant, adapter))

    def close(self) -> None:
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tokens(self, input_ids: torch.Tensor, adapter: str | bytes | None) -> torch.Tensor:
        if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or len(input_ids) != 1:
            given = list(input_ids.shape) if isinstance(input_ids, torch.Tensor) else type(input_ids).__name__
            raise KVTierError(f"input_ids must be a tensor of shape [1, tokens], one prompt at a time, not {given}.")
        if self.model.training:
            raise KVTierError("The model is in training mode, where dropout changes the KV. Call model.eval().")
        if adapter is None and getattr(self.model, "peft_config", None):
            raise KVTierError("The model has PEFT adapters, which change the KV. Name the active ones with adapter=.")
        return input_ids[0].cpu()

    def _state(self) -> ModelState:
        """Return the model's state now, or raise if this cache cannot serve it."""
        state = self._reader.read()
        if state.weights != self._initial.weights:
            raise KVTierError("The model's weights have changed or moved. Make a new PrefixCache.")
        if state.setup not in self._inspected:
            if inspect_model(self.model) != self._layout:
                raise KVTierError("The shape or dtype of the model's KV has changed. Make a new PrefixCache.")
            if len(self._inspected) >= _MAX_SETUPS:
                self._inspected = {self._initial.setup}
            self._inspected.add(state.setup)
        return state

    def _key_options(self, state: ModelState, tenant: str | None, adapter: str | bytes | None) -> dict[str, Any]:
        """Return the options that go into a key. A setup that has changed since opening is one more digest."""
        return {"tenant": tenant, "adapter": adapter, "media": None if state == self._initial else state.setup}

    def _load(self, tokens: torch.Tensor, state: ModelState, key_options: dict[str, Any]) -> WatchedCache:
        # The tensor has room for the whole prompt, so that misses count. Otherwise the hit rate would always be 100%.
        hit = self.cache.get(tokens, self._layout.empty(len(tokens)), stop=max(len(tokens) - 1, 0), **key_options)
        self.last_hit = Hit(hit.tokens, None, hit.by_tier, hit.reason)
        past = self._layout.build(hit.kv)
        past.model_states.add(state)
        return past


def _ends_by(stop: object, tokens: int) -> bool:
    """Whether `stop` is a position no later than `tokens`. One that is no position at all is for the put to refuse."""
    return isinstance(stop, SupportsIndex) and int(stop) <= tokens
