"""Joining the caches of single prompts into the cache of one batch with left padding."""

from collections.abc import Sequence
from typing import Any

import torch

from kvtier.integrations.transformers.layout import COMPRESSED_ROWS, CacheField, KVLayout
from kvtier.integrations.transformers.prefill import core_of, forget_position_offset


def join(layout: KVLayout, singles: Sequence[Any], batch: Any, length: int) -> None:
    """Fill the empty cache `batch` with a sequence for each of `singles`, padded to `length`."""
    for field in layout.fields if length else ():
        for number in field.layers:
            each = [field.tensors(past.layers[number]) for past in singles]
            joined = [torch.cat([_padded(field, own, length) for own in same]) for same in zip(*each, strict=True)]
            field.fill(batch.layers[number], joined, length)


def run_padding(model: Any, padding: torch.Tensor, past: Any) -> None:
    """Fill the cache of a row that has only padding so far. A state before the first token need not be zeros."""
    padding = padding[None].to(model.device)
    forget_position_offset(core_of(model))
    with torch.no_grad():
        core_of(model).base_model(
            input_ids=padding, attention_mask=torch.zeros_like(padding), cache=past, use_cache=True
        )


def _padded(field: CacheField, tensor: torch.Tensor, length: int) -> torch.Tensor:
    if field.is_state:
        return tensor
    if field.attribute == COMPRESSED_ROWS:  # they are numbered from the first token that is not padding
        return torch.nn.functional.pad(tensor, (0, 0, 0, -(-length // field.every) - tensor.shape[-2]))
    rows = min(length, field.window - 1) if field.window else length
    return torch.nn.functional.pad(tensor, (0, 0, rows - tensor.shape[-2], 0))
