"""Checking a caller's tensors against the spec, and bringing every arrangement of them to one form."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.engine.cache import whole_number
from kvtier.errors import KVTierError
from kvtier.keys import as_integers
from kvtier.kvcache.paged import AXES, KV, Paged
from kvtier.kvcache.spec import KVSpec

_DENSE = ("layer", "kv", "token", "head", "dim")
_MLA_DENSE = {3: ("layer", "token", "dim"), 4: ("layer", "token", "head", "dim")}


class Part(NamedTuple):
    """One of the caller's tensors, as [layer, kv, page, token, head, dim], and where it starts on the first two."""

    layer: int
    kv: int
    tensor: torch.Tensor


@dataclass(frozen=True, slots=True)
class View:
    """A dense tensor is one long page, and has no table."""

    parts: list[Part]
    table: NDArray[np.int64] | None

    @property
    def device(self) -> torch.device:
        return self.parts[0].tensor.device

    @property
    def page_tokens(self) -> int:
        return self.parts[0].tensor.shape[3]

    @property
    def tokens(self) -> int:
        return self.page_tokens * (1 if self.table is None else len(self.table))

    def check_pages(self, start: int, stop: int, *, writable: bool) -> None:
        """Check the pages of these tokens only: tables are often padded with -1."""
        if self.table is None or start >= stop:
            return
        first, pages = start // self.page_tokens, self.parts[0].tensor.shape[2]
        used = self.table[first : -(-stop // self.page_tokens)]
        if (outside := np.flatnonzero((used < 0) | (used >= pages))).size:
            at = first + outside[0]
            raise KVTierError(f"block_table[{at}] is {self.table[at]}, but the pool has pages 0 to {pages - 1}.")
        if writable and len(np.unique(used)) < len(used):
            raise KVTierError("block_table names a page twice, so a get would write over its own tokens.")


def view_of(kv: KV, spec: KVSpec, name: str, *, writable: bool) -> View:
    if isinstance(kv, Paged):
        pool, name, axes = kv.pool, f"{name}.pool", _paged_axes(kv, spec)
        table = as_integers(kv.block_table, "block_table").astype(np.int64)
    else:
        pool, axes, table = kv, _dense_axes(kv, spec), None
    sizes = dict(zip(_DENSE, spec.shape(0), strict=True))
    del sizes["token"]
    parts = list(_parts(pool, name, axes, sizes, getattr(torch, spec.dtype)))
    if len({(part.tensor.device, part.tensor.shape) for part in parts}) > 1:
        raise KVTierError(f"The tensors of {name} must have one shape and be on one device.")
    if writable:
        _check_distinct(parts, name)
    if isinstance(kv, Paged):
        parts = _in_pages(parts, kv, axes)
    return View(parts, table)


def leading(kv: KV, spec: KVSpec, tokens: int) -> KV:
    """Return a view of the first tokens, arranged as `kv` is. A pool stands for itself."""

    def cut(item: Any, axis: int) -> Any:
        if isinstance(item, torch.Tensor):
            return item.narrow(axis, 0, tokens)
        inner = [cut(element, axis - 1) for element in item]
        return inner if isinstance(item, list) else tuple(inner)

    return kv if isinstance(kv, Paged) else cut(kv, _dense_axes(kv, spec).index("token"))


def _dense_axes(kv: KV, spec: KVSpec) -> tuple[str, ...]:
    depth = 0
    while isinstance(kv, list | tuple) and kv and depth < len(_DENSE):
        kv, depth = kv[0], depth + 1
    return _MLA_DENSE.get(depth + getattr(kv, "ndim", 0), _DENSE) if spec.latent_dim else _DENSE


def _paged_axes(paged: Paged, spec: KVSpec) -> tuple[str, ...]:
    axes = tuple(paged.axes.replace(",", " ").split()) if isinstance(paged.axes, str) else ()
    if len(set(axes)) < len(axes) or not set(axes) <= set(AXES) or not {"page", "token"} & set(axes):
        raise KVTierError(f"axes is {paged.axes!r}. Name each axis once, from {' '.join(AXES)!r}.")
    for axis, size in zip(_DENSE, spec.shape(1), strict=True):
        if size > 1 and axis not in axes:
            raise KVTierError(f"axes is {paged.axes!r}, which lacks {axis!r}. The spec gives it a size of {size}.")
    return axes


def _parts(
    item: Any, name: str, axes: tuple[str, ...], sizes: dict[str, int], dtype: torch.dtype, **at: int
) -> Iterator[Part]:
    if isinstance(item, list | tuple) and axes[0] in ("layer", "kv"):
        if len(item) != sizes[axes[0]]:
            raise KVTierError(f"{name} has {len(item)} entries, but its {axes[0]} axis needs {sizes[axes[0]]}.")
        for position, element in enumerate(item):
            yield from _parts(element, f"{name}[{position}]", axes[1:], sizes, dtype, **at, **{axes[0]: position})
        return
    if not isinstance(item, torch.Tensor):
        raise KVTierError(f"{name} must be a torch tensor, not {type(item).__name__}.")
    if item.device.type not in ("cpu", "cuda"):
        raise KVTierError(f"{name} is on the device {item.device}. It must be on the CPU, or a CUDA or ROCm GPU.")
    if item.layout != torch.strided or item.is_nested:
        raise KVTierError(f"{name} is a sparse or nested tensor. It must be a dense one.")
    if item.dtype != dtype:
        raise KVTierError(f"{name} has dtype {item.dtype}, but the spec's dtype is {dtype}.")
    if item.ndim != len(axes) or any(
        sizes.get(axis, size) != size for axis, size in zip(axes, item.shape, strict=True)
    ):
        wanted = ", ".join(str(sizes.get(axis, f"{axis}s")) for axis in axes)
        raise KVTierError(f"{name} has shape {list(item.shape)}, but the spec needs [{wanted}] ({' '.join(axes)}).")
    shape, strides = dict(zip(axes, item.shape, strict=True)), dict(zip(axes, item.stride(), strict=True))
    whole = item.detach().as_strided([shape.get(a, 1) for a in AXES], [strides.get(a, 0) for a in AXES])
    yield Part(at.get("layer", 0), at.get("kv", 0), whole)


def _in_pages(parts: list[Part], paged: Paged, axes: tuple[str, ...]) -> list[Part]:
    slots = parts[0].tensor.shape[3]
    given = None if paged.page_tokens is None else whole_number(paged.page_tokens, "page_tokens")
    if "page" in axes:
        if given not in (None, slots):
            raise KVTierError(f"page_tokens is {given}, but the pool's pages have {slots} tokens.")
        return parts
    if not given:
        raise KVTierError("A pool without a page axis needs page_tokens, 1 or more.")
    pages = slots // given
    return [
        Part(layer, kv, torch.unflatten(tensor[:, :, 0, : pages * given], 2, (pages, given)))
        for layer, kv, tensor in parts
    ]


def _check_distinct(parts: list[Part], name: str) -> None:
    """An expanded tensor, or one tensor listed for every layer, cannot hold what a get writes."""
    if not parts[0].tensor.numel():
        return
    repeated = len({part.tensor.data_ptr() for part in parts}) < len(parts)
    for layout in {(part.tensor.stride(), part.tensor.shape) for part in parts}:
        span = 1
        for stride, size in sorted(zip(*layout, strict=True)):
            repeated |= size > 1 and stride < span
            span += stride * (size - 1)
    if repeated:
        raise KVTierError(f"{name} is not writable: its elements share memory, as an expanded tensor's do.")
