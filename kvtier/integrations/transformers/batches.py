"""Joining the caches of single prompts into the cache of one batch with left padding."""

from collections.abc import Sequence
from typing import Any

import torch

from kvtier.integrations.transformers.layout import COMPRESSED_ROWS, CacheField, KVLayout


def join(layout: KVLayout, singles: Sequence[Any], batch: Any, length: int) -> None:
    """Fill the empty cache `batch` with a sequence for each of `singles`, padded to `length`. None is only padding."""
    filled = [past for past in singles if past is not None]
    for field in layout.fields if filled else ():
        for number in field.layers:
            blank = [tensor.new_zeros(()).expand_as(tensor) for tensor in field.tensors(filled[0].layers[number])]
            each = [blank if past is None else field.tensors(past.layers[number]) for past in singles]
            joined = [torch.cat([_padded(field, own, length) for own in same]) for same in zip(*each, strict=True)]
            field.fill(batch.layers[number], joined, length)


def _padded(field: CacheField, tensor: torch.Tensor, length: int) -> torch.Tensor:
    if field.is_state:
        return tensor
    if field.attribute == COMPRESSED_ROWS:  # they are numbered from the first token that is not padding
        return torch.nn.functional.pad(tensor, (0, 0, 0, -(-length // field.every) - tensor.shape[-2]))
    rows = min(length, field.window - 1) if field.window else length
    return torch.nn.functional.pad(tensor, (0, 0, rows - tensor.shape[-2], 0))
