"""Running a model on a part of one prompt, with the inputs that its `generate` would give it."""

import inspect
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from kvtier.integrations.transformers.images import Image, ImageFeatures, image_inputs


class PromptPrefill:
    """What is left to compute of one prompt without padding, from `start` on. Images before that are not encoded."""

    def __init__(self, model: Any, tokens: torch.Tensor, images: Sequence[Image] = (), start: int = 0) -> None:
        self._model, self._core, self._images = model, core_of(model), images
        self._input_ids, self._start = tokens[None], start
        left = [image for image in images if image.stop > start]
        self.features = ImageFeatures(self._core, left) if left else None

    def run(self, past: Any, ends: Iterable[int], step_tokens: int | None = None, logits: int = 1) -> Any:
        """Compute up to each of the rising `ends`, `step_tokens` at a time, and return the last step's last logits."""
        output = None
        for end in ends:
            while self._start < end:
                start, stop = self._start, min(self._start + (step_tokens or end), end)
                inputs = {
                    "input_ids": self._input_ids[:, start:stop].to(self._core.device),
                    **self._features(start, stop),
                }
                if "position_ids" in self._accepted:
                    inputs["position_ids"] = self._positions[..., start:stop].to(self._core.device)
                if "logits_to_keep" in self._accepted:
                    inputs["logits_to_keep"] = logits
                with torch.no_grad():
                    output = self._model(**inputs, cache=past, use_cache=True, return_dict=True).logits[:, -logits:]
                self._start = stop
        return output

    def remaining_features(self) -> dict[str, Any]:
        """Return the arguments that give `generate` the features of the images that `run` has not come to."""
        return self._features(self._start, self._input_ids.shape[1])

    def _features(self, start: int, stop: int) -> dict[str, Any]:
        return self.features.inputs(start, stop) if self.features else {}

    @cached_property
    def _accepted(self) -> set[str]:
        return set(inspect.signature(self._core.forward).parameters)

    @cached_property
    def _positions(self) -> torch.Tensor:
        return position_ids(self._core, self._input_ids, self.whole_inputs())

    def whole_inputs(self) -> dict[str, torch.Tensor]:
        """Return what a processor would add to `input_ids` for the whole prompt."""
        inputs = image_inputs(self._images) if self._images else {}
        if self._images and self._images[0].has_token_types:
            inputs["mm_token_type_ids"] = (self._input_ids == self._core.config.image_token_id).long()
        return inputs


def core_of(model: Any) -> Any:
    """Return the transformers model itself, which may lie inside a wrapper such as PEFT's or torch.compile's."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def position_ids(core: Any, input_ids: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """Return the positions that `generate` gives these prompts when it begins without a cache.

    With a filled cache, a model with M-RoPE would shift them by the offset that its previous call left behind.
    """
    names = ("attention_mask", "image_grid_thw", "mm_token_type_ids")
    given = {name: inputs[name].to(input_ids.device) for name in names if inputs.get(name) is not None}
    positions: torch.Tensor = core._prepare_position_ids_for_generation(input_ids, given)
    return positions


def forget_position_offset(core: Any) -> None:
    """Make a model with M-RoPE count positions as for text, whatever images its previous call had."""
    if getattr(core.base_model, "rope_deltas", None) is not None:
        core.base_model.rope_deltas = None
