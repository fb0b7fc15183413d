"""Moving one prompt's prefix between a transformers cache and a `KVCache`.

A window or a state is put only at the position at which `Checkpoints` copied it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from kvtier import BlockingKVCache, Hit, Reason, Stored
from kvtier.integrations.transformers.checkpoints import Checkpoints, room
from kvtier.integrations.transformers.images import Image
from kvtier.integrations.transformers.layout import KVLayout
from kvtier.integrations.transformers.state import ModelState
from kvtier.integrations.transformers.watched_cache import WatchedCache


class Prompt(NamedTuple):
    """One prompt without padding, and all else that its blocks' keys are made from."""

    tokens: torch.Tensor
    images: Sequence[Image]
    state: ModelState
    key_options: dict[str, Any]


class PrefixStore:
    """The gets and puts of a `PrefixCache`."""

    def __init__(self, cache: BlockingKVCache, layout: KVLayout) -> None:
        self._cache, self._layout, self._chunk_tokens = cache, layout, cache.settings.chunk_tokens

    def new_cache(self, prompt: Prompt, wanted: Sequence[int] = ()) -> WatchedCache:
        past = WatchedCache(Checkpoints(self._layout, self._chunk_tokens, wanted))
        past.model_states.add(prompt.state)
        past.adapter = prompt.key_options["adapter"]
        return past

    def load(self, prompt: Prompt) -> tuple[WatchedCache, Hit]:
        """Return a cache with the longest prefix that leaves out the last token, and the hit without its tensors."""
        # `out` has room for the whole prompt, so that misses count. Otherwise the hit rate would always be 100%.
        count, stop = len(prompt.tokens), max(len(prompt.tokens) - 1, 0)
        # Windows get room for the last two positions that can be restored. The earlier is for a damaged block.
        ends = self._cache.positions(prompt.tokens, stop=stop, **prompt.key_options) if self._layout.windows else []
        out = room(self._layout, self._chunk_tokens, count, ends[-2:])
        hit = self._cache.get(prompt.tokens, self._as_kv(out), stop=stop, **prompt.key_options)
        # Checkpoints go where this prompt branches from an earlier one, and at its last edge that a get can reach.
        past = self.new_cache(prompt, [hit.matched, stop - stop % self._chunk_tokens])
        self._layout.build(past, past.checkpoints.adopt(out, hit.tokens), hit.tokens)
        past.step_ends = [end for end in past.checkpoints.wanted if end > hit.tokens and self._layout.states] + [count]
        return past, replace(hit, kv=None)

    def store(self, prompt: Prompt, past: Any, answer_start: int | None = None) -> Stored:
        """Put a cache's rows and checkpoints. A put has one checkpoint and one phase, so there may be several."""
        layout, chunk_tokens = self._layout, self._chunk_tokens
        length = min(layout.measure(past)[1], len(prompt.tokens))
        answer_start = length if answer_start is None else answer_start
        ends = [answer_start, length]
        if layout.needs_checkpoints:
            if past.length == length:
                past.record_states()
            ends += [*past.checkpoints.wanted, *past.checkpoints.states]
        rows, start = layout.read_rows(past, length), 0
        stored = Stored(0, Reason.PARTIAL_CHUNK)
        for stop in sorted({end - end % chunk_tokens for end in ends if chunk_tokens <= end <= length}):
            checkpoint = past.checkpoints.at(stop, start) if layout.needs_checkpoints else {}
            if checkpoint is None and not rows:
                stored = Stored(0, None)
                continue
            kv = self._as_kv({field.name: None for field in layout.fields} | rows | (checkpoint or {}))
            phase: Literal["prefill", "decode"] = "decode" if stop > answer_start else "prefill"
            tokens = prompt.tokens if phase == "decode" else prompt.tokens[:answer_start]
            stored = self._cache.put(tokens, kv, start=start, stop=stop, phase=phase, **prompt.key_options)
            if stored.reason:
                break
            if checkpoint is not None:  # a put reads no window before its start, so only a checkpoint moves that
                start = stop
        if layout.needs_checkpoints:  # rows beyond the last checkpoint give no hit yet
            return replace(stored, tokens=self._cache.lookup(prompt.tokens[:length], **prompt.key_options))
        return stored

    def _as_kv(self, by_part: dict[str, Any]) -> Any:
        return next(iter(by_part.values())) if self._layout.is_plain else by_part
