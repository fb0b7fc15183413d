"""A tiered prefix cache for transformers' `generate()`.

with PrefixCache(model, settings) as prefixes:
    output = prefixes.generate(input_ids, max_new_tokens=64)
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self, SupportsIndex

import torch

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("This needs transformers. Install kvtier with its extra: kvtier[transformers].") from error

from kvtier import BlockingKVCache, Hit, KVTierError, Settings, Stored
from kvtier.integrations.transformers.batches import join, run_padding
from kvtier.integrations.transformers.hooks import refusing_hooks_that_edit
from kvtier.integrations.transformers.images import Image, find_images, media_token_ids
from kvtier.integrations.transformers.layout import KVLayout
from kvtier.integrations.transformers.models import about_model, model_name
from kvtier.integrations.transformers.options import checked_options, unpadded
from kvtier.integrations.transformers.prefill import PromptPrefill, forget_position_offset, position_ids
from kvtier.integrations.transformers.prefix_store import PrefixStore, Prompt
from kvtier.integrations.transformers.probe import check_images, check_padding, inspect_model
from kvtier.integrations.transformers.state import ModelState, StateReader
from kvtier.integrations.transformers.watched_cache import WatchedCache, announce_step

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
        self._core = self._reader.core
        self._initial = self._reader.read()
        self._inspected: dict[str, set[str]] = {self._initial.setup: set()}
        """For each setup that can be served, which of padding and images it was tried with."""
        spec = self._layout.spec(model_name(model), self._reader.name(self._initial, revision))
        self.cache = BlockingKVCache(spec, settings, about=about_model(model, revision, spec.revision))
        self._prefixes = PrefixStore(self.cache, self._layout)
        self._hook = None
        if self._layout.states:
            self._hook = self._core.base_model.register_forward_pre_hook(announce_step, with_kwargs=True)
        self.last_hits: list[Hit] = []
        """What the latest `restore` or `generate` found for each of its prompts, without the tensors."""
        self.last_hit: Hit | None = None
        """The last of `last_hits`."""

    def generate(
        self, input_ids: torch.Tensor, *, tenant: str | None = None, adapter: str | bytes | None = None, **options: Any
    ) -> Any:
        """Return what `model.generate` does, computing only the tokens that are not cached, and store the rest."""
        self._check_call(input_ids, adapter)
        used, state = checked_options(self.model, options), self._state()
        each = unpadded(input_ids, used)
        images = find_images(self.model.config, each, options)
        prompts = [self._prompt(*own, state, tenant, adapter) for own in zip(each, images, strict=True)]
        copies = max(used.get(name) or 1 for name in ("num_beams", "num_return_sequences"))
        is_padded = any(len(tokens) < input_ids.shape[1] for tokens in each)
        self._probe(prompts, is_padded)
        self.last_hits, step_tokens = [], used.get("prefill_chunk_size")
        with refusing_hooks_that_edit(self._core) if adapter is None else nullcontext():
            if len(prompts) * copies > 1 or is_padded:
                past = self._prefill_batch(prompts, input_ids, copies, step_tokens)
                past.is_padded = is_padded
                return self.model.generate(input_ids, cache=past, **self._model_options(input_ids, options))
            past = self._load(prompt := prompts[0])
            prefill = PromptPrefill(self.model, prompt.tokens, prompt.images, past.length)
            prefill.run(past, past.step_ends[:-1], step_tokens)
            options = self._model_options(input_ids, options) | prefill.remaining_features()
            output = self.model.generate(input_ids, cache=past, **options)
        if self._is_unchanged(past):
            sequences = output if isinstance(output, torch.Tensor) else output.sequences
            self._prefixes.store(prompt._replace(tokens=sequences[0].cpu()), past, answer_start=len(prompt.tokens))
        return output

    def restore(self, input_ids: torch.Tensor, *, tenant: str | None = None, adapter: str | bytes | None = None) -> Any:
        """Return a `DynamicCache` with the longest prefix that is cached.

        The last token is always left out: given the whole prompt, `generate` would run all of it again.
        The cache's `step_ends` says where to end the steps of the prefill, so that states can be kept.
        """
        prompt, self.last_hits = self._text_prompt(input_ids, tenant, adapter), []
        past = self._load(prompt)
        past.watch(self._reader.read)
        past.prompt_tokens = len(prompt.tokens)
        forget_position_offset(self._core)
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
        prompt = self._text_prompt(input_ids, tenant, adapter)
        sequences, _ = self._layout.measure(past)
        if stop is not None and (isinstance(stop, bool) or not isinstance(stop, SupportsIndex) or int(stop) < 0):
            raise KVTierError(f"stop must be a whole number, 0 or more, not {stop!r}.")
        prompt, prompt_tokens = prompt._replace(tokens=prompt.tokens[:stop]), 0
        if isinstance(past, WatchedCache):
            if past.model_states != {prompt.state}:
                raise KVTierError(
                    "The model changed while this cache was in use: its weights, its adapters, its settings or "
                    "autocast. Keep them the same from restore to save."
                )
            if past.adapter != adapter:
                raise KVTierError("This cache was restored with another adapter=. Pass the same one to save.")
            if past.is_padded:
                raise KVTierError("This cache has padding, which changes the KV. generate has stored its prompts.")
            prompt_tokens = past.prompt_tokens
        if self._layout.needs_checkpoints and not (
            isinstance(past, WatchedCache) and past.checkpoints.chunk_tokens == self.cache.settings.chunk_tokens
        ):
            raise KVTierError(
                "The model has sliding windows or states, and this cache has not kept them at the edges of chunks. "
                "Run the model with the cache that restore returns."
            )
        if sequences > 1 and len(prompt.tokens) > prompt_tokens:
            raise KVTierError(
                f"The cache has {sequences} rows, and nothing says which of them holds these tokens. Save only the "
                "prompt that was restored, or keep one row with batch_select_indices."
            )
        return self._prefixes.store(prompt, past)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_call(self, input_ids: torch.Tensor, adapter: str | bytes | None) -> None:
        if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or not len(input_ids):
            given = list(input_ids.shape) if isinstance(input_ids, torch.Tensor) else type(input_ids).__name__
            raise KVTierError(f"input_ids must be a tensor of shape [prompts, tokens], not {given}.")
        if self.model.training:
            raise KVTierError("The model is in training mode, where dropout changes the KV. Call model.eval().")
        if adapter is None and getattr(self.model, "peft_config", None):
            raise KVTierError("The model has PEFT adapters, which change the KV. Name the active ones with adapter=.")

    def _state(self) -> ModelState:
        """Return the model's state now, or raise if this cache cannot serve it."""
        state = self._reader.read()
        if state.weights != self._initial.weights:
            raise KVTierError("The model's weights have changed or moved. Make a new PrefixCache.")
        if state.setup not in self._inspected:
            if inspect_model(self.model) != self._layout:
                raise KVTierError("The shape or dtype of the model's KV has changed. Make a new PrefixCache.")
            if len(self._inspected) >= _MAX_SETUPS:
                self._inspected = {self._initial.setup: set()}
            self._inspected[state.setup] = set()
        return state

    def _probe(self, prompts: Sequence[Prompt], is_padded: bool) -> None:
        """Try the model with padding and with an image, the first time that it meets each."""
        tried = self._inspected[prompts[0].state.setup]
        if is_padded and "padding" not in tried:
            check_padding(self.model, self._layout)
            tried.add("padding")
        for prompt in prompts:
            # Token types can change what an image's tokens attend to.
            if prompt.images and (kind := f"images {prompt.images[0].has_token_types}") not in tried:
                check_images(self.model, prompt.tokens, prompt.images[0])
                tried.add(kind)

    def _is_unchanged(self, past: WatchedCache) -> bool:
        """Whether the model is as it was for all of this cache. A callback or another thread may have changed it."""
        past.model_states.add(self._reader.read())
        return len(past.model_states) == 1

    def _text_prompt(self, input_ids: torch.Tensor, tenant: str | None, adapter: str | bytes | None) -> Prompt:
        self._check_call(input_ids, adapter)
        if len(input_ids) > 1:
            raise KVTierError(f"restore and save take one prompt at a time, not {len(input_ids)}. Use generate.")
        tokens = input_ids[0].cpu()
        if any((tokens == token).any() for token in media_token_ids(self.model.config)):
            raise KVTierError(
                "The prompt has tokens that stand for an image or another medium, which restore and save cannot see. "
                "Use generate, with pixel_values."
            )
        return self._prompt(tokens, (), self._state(), tenant, adapter)

    def _prompt(
        self,
        tokens: torch.Tensor,
        images: Sequence[Image],
        state: ModelState,
        tenant: str | None,
        adapter: str | bytes | None,
    ) -> Prompt:
        """Return a prompt with the options for its keys. A setup that changed since opening is one more digest."""
        media: Any = None if state == self._initial else state.setup
        if media_token_ids(self.model.config):  # its digests all have positions, so that text and images share blocks
            digests = {image.start: image.digest() for image in images}
            media = digests | ({0: media + digests.get(0, "")} if media else {}) or None
        return Prompt(tokens, images, state, {"tenant": tenant, "adapter": adapter, "media": media})

    def _model_options(self, input_ids: torch.Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options for the model's `generate`, with positions in place of the images that give them."""
        if not media_token_ids(self.model.config):
            return options
        kept = {name: value for name, value in options.items() if name not in ("pixel_values", "image_grid_thw")}
        return kept | {"position_ids": position_ids(self._core, input_ids, options)}

    def _prefill_batch(
        self, prompts: Sequence[Prompt], input_ids: torch.Tensor, copies: int, step_tokens: int | None
    ) -> WatchedCache:
        """Compute and store each prompt by itself, but for its last token, and return one cache of them all.

        Hits end at different places, and a state cannot be cut back to a common one. Nothing that is computed in the
        batch is stored: padding changes the KV of some models, and beams change places.
        """
        if any(image.stop == len(prompt.tokens) for prompt in prompts for image in prompt.images):
            raise KVTierError("In a batch, or with several beams or samples, a prompt must not end in an image.")
        batch, singles = self._prefixes.new_cache(prompts[0]), []
        for prompt, row in zip(prompts, input_ids, strict=True):
            past, last = self._load(prompt), len(prompt.tokens) - 1
            prefill = PromptPrefill(self.model, prompt.tokens, prompt.images, past.length)
            prefill.run(past, [*past.step_ends[:-1], last], step_tokens)
            if last and self._is_unchanged(past):
                self._prefixes.store(prompt, past)
            elif len(row) > 1 and not last:
                run_padding(self.model, row[:-1], past)
            past.checkpoints.rewind(0)
            batch.model_states |= past.model_states
            singles += [past] * copies  # `generate` repeats a prompt for each beam, but not the cache
        join(self._layout, singles, batch, input_ids.shape[1] - 1)
        batch.is_recording = False
        return batch

    def _load(self, prompt: Prompt) -> WatchedCache:
        past, self.last_hit = self._prefixes.load(prompt)
        self.last_hits.append(self.last_hit)
        return past
