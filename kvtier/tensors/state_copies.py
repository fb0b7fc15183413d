"""Copies of a request's states, on their own device and in the order of the caller's stream.

A model changes a state in place at every step. So a save, which runs beside later steps, must read a copy.
"""

from collections.abc import Iterator

import torch

from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.parts import PartViews
from kvtier.tensors.views import KVView, view_of


class StateCopy:
    """Room for all the state parts of one request."""

    def __init__(self, layout: BlockLayout, device: torch.device) -> None:
        self._parts = [part for part in layout.parts if part.state]
        self._tensors = {
            part.name: torch.empty(part.dense_shape(1), dtype=getattr(torch, part.dtype), device=device)
            for part in self._parts
        }
        self._views = {
            part.name: view_of(self._tensors[part.name].view(part.layers, *part.shape), part, part.name, writable=False)
            for part in self._parts
        }

    @torch.inference_mode()
    def take(self, views: PartViews) -> PartViews:
        """Copy a request's states, and return its views with the copies in their place."""
        for name, tensor in self._tensors.items():
            for where, state in _pieces(views.by_name[name]):
                tensor[where].copy_(state)
        return PartViews(views.layout, views.by_name | self._views)

    @torch.inference_mode()
    def put_back(self, views: PartViews) -> None:
        for name, tensor in self._tensors.items():
            for where, state in _pieces(views.by_name[name]):
                state.copy_(tensor[where])


@torch.inference_mode()
def clear_states(views: PartViews) -> None:
    for part in views.layout.parts:
        for _, state in _pieces(views.by_name[part.name]) if part.state else ():
            state.zero_()


def _pieces(view: KVView) -> Iterator[tuple[tuple[slice, slice], torch.Tensor]]:
    """Yield the state in each of a pool's tensors, with its place on the layer and kv axes of the whole."""
    assert view.table is not None
    page, (layers, planes) = int(view.table[0]), view.shape[:2]
    for layer, kv, tensor, strides in view.tensors:
        yield (slice(layer, layer + layers), slice(kv, kv + planes)), tensor.as_strided(view.shape, strides)[:, :, page]
