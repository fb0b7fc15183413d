"""A tiered prefix cache for transformers' `generate()`.

with PrefixCache(model, settings) as prefixes:
    output = prefixes.generate(input_ids, max_new_tokens=64)
"""

from typing import Any, Self

import torch

from kvtier.blocking import BlockingKVCache
from kvtier.errors import KVTierError, Reason
from kvtier.integrations.transformers_models import Layout, fingerprint, inspect_model, model_name, weight_versions
from kvtier.kvcache.calls import Digest, Hit, Stored
from kvtier.settings import Settings

__all__ = ["PrefixCache"]

_REFUSED_OPTIONS = {
    "it replaces the cache": ("cache", "past_key_values", "cache_implementation", "custom_generate"),
    "it changes the prompt": ("token_healing",),
    "assisted decoding answers differently from a filled cache": (
        "assistant_model",
        "assistant_early_exit",
        "prompt_lookup_num_tokens",
        "use_mtp",
    ),
}
_HARMLESS_TENSORS = ("attention_mask", "negative_prompt_ids", "negative_prompt_attention_mask")


class PrefixCache:
    """Open once made. A model whose cache cannot be restored exactly is refused here, by name.

    Stored blocks belong to these very weights, which are hashed once. Give a `revision` to skip that,
    and change it whenever the weights change.
    """

    def __init__(self, model: Any, settings: Settings | None = None, *, revision: str | None = None) -> None:
        self.model = model
        self._layout: Layout = inspect_model(model)
        self._versions = weight_versions(model)
        self.cache = BlockingKVCache(self._layout.spec(model_name(model), fingerprint(model, revision)), settings)
        self.last_hit: Hit | None = None
        """What the latest `restore` or `generate` found, without its tensor."""

    def generate(
        self, input_ids: torch.Tensor, *, tenant: str | None = None, adapter: Digest | None = None, **options: Any
    ) -> Any:
        """Return what `model.generate` does, computing only the tokens that are not held, and store the rest."""
        self._check_options(options)
        past = self.restore(input_ids, tenant=tenant, adapter=adapter)
        rows = max(self._option(options, name) or 1 for name in ("num_beams", "num_return_sequences"))
        if rows > 1:  # `generate` repeats the prompt for each, but not the cache
            past.batch_repeat_interleave(rows)
        output = self.model.generate(input_ids, cache=past, **options)
        sequences = output if isinstance(output, torch.Tensor) else output.sequences
        stored = self.save(input_ids, past, tenant=tenant, adapter=adapter)
        # With several beams or samples, the cache's first row need not be the first answer's.
        if stored.reason in (None, Reason.PARTIAL_CHUNK) and rows == 1:
            kv = self._layout.read(past)
            self.cache.put(sequences[0], kv, start=stored.tokens, tenant=tenant, adapter=adapter, phase="decode")
        return output

    def restore(self, input_ids: torch.Tensor, *, tenant: str | None = None, adapter: Digest | None = None) -> Any:
        """Return a `DynamicCache` with the longest prefix that is held.

        It always leaves out the last token: given the whole prompt, `generate` would run all of it again.
        """
        tokens = self._tokens(input_ids, adapter)[:-1]
        out = self._layout.empty(self.cache.find(tokens, tenant=tenant, adapter=adapter))
        hit = self.cache.get(tokens, out, tenant=tenant, adapter=adapter)
        whole = len(tokens) - len(tokens) % self.cache.settings.chunk_tokens
        reason = Reason.MISS if hit.tokens < whole and hit.reason in (None, Reason.PARTIAL_CHUNK) else hit.reason
        self.last_hit = Hit(hit.tokens, None, hit.by_tier, reason)
        return self._layout.build(hit.kv)

    def save(
        self, input_ids: torch.Tensor, past: Any, *, tenant: str | None = None, adapter: Digest | None = None
    ) -> Stored:
        """Store what a `DynamicCache` holds of these tokens."""
        tokens = self._tokens(input_ids, adapter)
        return self.cache.put(tokens, self._layout.read(past), tenant=tenant, adapter=adapter)

    def close(self) -> None:
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tokens(self, input_ids: torch.Tensor, adapter: Digest | None) -> torch.Tensor:
        if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or len(input_ids) != 1:
            given = list(input_ids.shape) if isinstance(input_ids, torch.Tensor) else type(input_ids).__name__
            raise KVTierError(f"input_ids must be a tensor of shape [1, tokens], one prompt at a time, not {given}.")
        if self.model.training:
            raise KVTierError("The model is in training mode, where dropout changes the KV. Call model.eval().")
        if weight_versions(self.model) != self._versions:
            raise KVTierError("The model's weights have changed or moved. Make a new PrefixCache.")
        if adapter is None and getattr(self.model, "peft_config", None):
            raise KVTierError("The model has PEFT adapters, which change the KV. Name the active ones with adapter=.")
        return input_ids[0].cpu()

    def _option(self, options: dict[str, Any], name: str) -> Any:
        """Return the value that `generate` will use."""
        configs = options.get("generation_config"), self.model.generation_config
        values = options.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    def _check_options(self, options: dict[str, Any]) -> None:
        for problem, names in _REFUSED_OPTIONS.items():
            for name in names:
                if self._option(options, name) not in (None, False):
                    raise KVTierError(f"{name} cannot be used with a PrefixCache: {problem}.")
        if self._option(options, "use_cache") is False:
            raise KVTierError("use_cache is False, so there is no KV to keep. Pass use_cache=True.")
        for name, value in options.items():
            if isinstance(value, torch.Tensor) and name not in _HARMLESS_TENSORS and not name.endswith("_token_id"):
                raise KVTierError(f"{name} would change the KV without changing the tokens, so it cannot be used.")
        if (mask := options.get("attention_mask")) is not None and not bool(mask.all()):
            raise KVTierError("attention_mask has padding, which changes the KV. Pass the prompt without padding.")
