"""Checking a caller's tensors against the spec, and bringing every arrangement of them to one form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvtier.errors import KVTierError
from kvtier.keys import as_integers
from kvtier.limits import whole_number
from kvtier.tensors.paged import AXES, KV, Paged
from kvtier.tensors.spec import Part

_DENSE = ("layer", "kv", "token", "head", "dim")
_WITHOUT_KV = {3: ("layer", "token", "dim"), 4: ("layer", "token", "head", "dim")}
_NO_ENTRIES = np.empty(0, np.int64)
_ROW_AXES = ("kv", "head", "dim")
_STATE_POOLS = (("layer", "page"), ("page", "layer"))


class LayerTensor(NamedTuple):
    """One of the caller's tensors, and where it starts on the first two of [layer, kv, page, token, head, dim]."""

    layer: int
    kv: int
    tensor: torch.Tensor
    strides: tuple[int, ...]
    """The tensor's strides on all six axes."""


@dataclass(frozen=True, slots=True)
class KVView:
    """One part of a caller's KV in a standard form, as a paged pool.

    A dense tensor counts as one long page, and has no table. A state counts as one token, and so does a row that
    several tokens share.
    """

    name: str
    """What the caller calls it."""
    tensors: list[LayerTensor]
    shape: tuple[int, ...]
    """The shape that every tensor has, on all six axes."""
    table: NDArray[np.int64] | None
    table_name: str = ""
    grids: dict[int, Any] = field(default_factory=dict, compare=False)
    """The `Grid`s that have been built, by the tokens in their unit. All views of one attached pool share them."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].tensor.device

    @property
    def pages(self) -> int:
        return self.shape[2]

    @property
    def page_tokens(self) -> int:
        return self.shape[3]

    @property
    def tokens(self) -> int:
        return self.page_tokens * (1 if self.table is None else len(self.table))

    def of_layers(self, layers: range) -> "KVView":
        if self.shape[0] == 1:
            tensors = [own._replace(layer=own.layer - layers.start) for own in self.tensors if own.layer in layers]
        else:
            whole = [(own, own.tensor.as_strided(self.shape, own.strides)) for own in self.tensors]
            tensors = [own._replace(tensor=tensor[layers.start : layers.stop]) for own, tensor in whole]
        return replace(self, tensors=tensors, shape=(min(self.shape[0], len(layers)), *self.shape[1:]), grids={})

    def state_addresses(self) -> list[int] | None:
        """Return where each layer's state begins, if every one of them is contiguous."""
        if any(own.kv for own in self.tensors):
            return None
        _, planes, _, _, heads, dim = self.shape
        page, addresses = 0 if self.table is None else int(self.table[0]), []
        for _, _, tensor, strides in self.tensors:
            inner = (planes, strides[1], heads * dim), (heads, strides[4], dim), (dim, strides[5], 1)
            if any(size > 1 and stride != contiguous for size, stride, contiguous in inner):
                return None
            first = tensor.data_ptr() + page * strides[2] * tensor.itemsize
            addresses += [first + layer * strides[0] * tensor.itemsize for layer in range(self.shape[0])]
        return addresses

    def has(self, start: int, stop: int) -> bool:
        """Whether there is memory for tokens `start` to `stop`."""
        return stop <= self.tokens and (self.table is None or -1 not in self._entries(start, stop))

    def check_pages(self, start: int, stop: int, *, writable: bool) -> None:
        """Check the table's entries for tokens `start` to `stop`. Entries before `start` are unused, and may be -1."""
        used = self._checked_entries(start, stop, 0)
        if writable and _has_repeats(used):
            raise KVTierError(f"{self.table_name} names a page twice. Each page holds other tokens.")

    def check_window_pages(self, start: int, stop: int) -> None:
        """Check a window's table, in which any entry may be -1."""
        used = self._checked_entries(start, stop, -1)
        if _has_repeats(used[used >= 0]):
            raise KVTierError(f"{self.table_name} names a page twice. Give -1 where the window has no page.")

    def _entries(self, start: int, stop: int) -> NDArray[np.int64]:
        if self.table is None or start >= stop:
            return _NO_ENTRIES
        return self.table[start // self.page_tokens : -(-stop // self.page_tokens)]

    def _checked_entries(self, start: int, stop: int, lowest: int) -> NDArray[np.int64]:
        used, pages = self._entries(start, stop), self.pages
        if used.size and not lowest <= used.min() <= used.max() < pages:
            outside = np.flatnonzero((used < lowest) | (used >= pages))
            at = start // self.page_tokens + outside[0]
            raise KVTierError(
                f"{self.table_name}[{at}] is {used[outside[0]]}, but the pool has pages 0 to {pages - 1}."
            )
        return used


def view_of(kv: KV, part: Part, name: str, *, writable: bool) -> KVView:
    if not isinstance(kv, Paged):
        return _view(kv, part, name, _dense_axes(kv, part), writable)
    pool = pool_view(kv, part, f"{name}.pool", writable=writable)
    return with_table(pool, part, kv.block_table, f"{name}.block_table" if "[" in name else "block_table", name)


def pool_view(paged: Paged, part: Part, name: str, *, writable: bool) -> KVView:
    """Check a pool, without its table."""
    axes = _paged_axes(paged, part)
    return _in_pages(_view(paged.pool, part, name, axes, writable), paged, axes)


def with_table(pool: KVView, part: Part, block_table: Any, table_name: str, name: str) -> KVView:
    """Return one sequence's view of a pool."""
    table = as_integers(block_table, table_name).astype(np.int64)
    view = replace(pool, name=name, table=table if part.window else _without_padding(table), table_name=table_name)
    if part.state:
        if view.tokens != 1:
            raise KVTierError(f"{name} is a state, so its block_table must name one page, not {view.tokens}.")
        view.check_pages(0, 1, writable=False)
    return view


def _view(pool: Any, part: Part, name: str, axes: tuple[str, ...], writable: bool) -> KVView:
    sizes = dict(zip(_DENSE, part.dense_shape(0), strict=True))
    del sizes["token"]
    found, inner = _tensors(pool, name, axes, sizes)
    # A pool is often a hundred tensors that are all alike, and this runs on the caller's thread.
    kinds: dict[object, tuple[int, ...]] = {}
    tensors, first = [], found[0][2]
    for at, own_name, item in found:
        _check_storage(item, own_name)
        if (strides := kinds.get(kind := (item.shape, item.stride(), item.dtype, item.device))) is None:
            _check_form(item, own_name, inner, sizes, getattr(torch, part.dtype))
            if (item.device, item.shape) != (first.device, first.shape):
                raise KVTierError(
                    f"The tensors of {name} must have one shape and be on one device, but {own_name} differs from "
                    f"{found[0][1]}. Every layer must start at the first token, which a sliding window does not."
                )
            strides = kinds[kind] = _on_all_axes(item.stride(), inner, 0)
        tensors.append(LayerTensor(at.get("layer", 0), at.get("kv", 0), item.detach(), strides))
    view = KVView(name, tensors, _on_all_axes(first.shape, inner, 1), None)
    if first.numel():
        _check_memory(view, name, writable)
    return view


def leading(kv: KV, part: Part, tokens: int) -> KV:
    """Return a view of the first tokens, arranged as `kv` is. A `Paged` and a state are returned as they are."""

    def cut(item: Any, axis: int) -> Any:
        if isinstance(item, torch.Tensor):
            return item.narrow(axis, 0, min(tokens // part.every, item.shape[axis]))
        inner = [cut(element, axis - 1) for element in item]
        return inner if isinstance(item, list) else tuple(inner)

    return kv if isinstance(kv, Paged) or part.state else cut(kv, _dense_axes(kv, part).index("token"))


def _has_repeats(pages: NDArray[np.int64]) -> bool:
    """Many times as fast as `np.unique`, which hashes."""
    ordered = np.sort(pages)
    return bool((ordered[1:] == ordered[:-1]).any())


def _without_padding(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a block table without the entries of -1 at its end."""
    if not table.size or table[-1] != -1:
        return table
    used = np.flatnonzero(table != -1)
    return table[: used[-1] + 1 if used.size else 0]


def _dense_axes(kv: KV, part: Part) -> tuple[str, ...]:
    if part.state:
        return "layer", *_ROW_AXES[-len(part.shape) :]
    depth = 0
    while isinstance(kv, list | tuple) and kv and depth < len(_DENSE):
        kv, depth = kv[0], depth + 1
    rank = depth + getattr(kv, "ndim", 0)
    return _WITHOUT_KV.get(rank, _DENSE) if rank >= len(part.shape) + 2 else _DENSE


def _paged_axes(paged: Paged, part: Part) -> tuple[str, ...]:
    axes = tuple(paged.axes.replace(",", " ").split()) if isinstance(paged.axes, str) else ()
    if part.state:
        axes = _STATE_POOLS[0] if axes == AXES else axes
        if axes not in _STATE_POOLS:
            raise KVTierError(
                f"axes is {paged.axes!r}. For the state {part.name!r}, give 'layer page' or 'page layer'."
            )
        axes += _ROW_AXES[-len(part.shape) :]
    if len(set(axes)) < len(axes) or not set(axes) <= set(AXES) or not {"page", "token"} & set(axes):
        raise KVTierError(f"axes is {paged.axes!r}. Name each axis once, from {' '.join(AXES)!r}.")
    for axis, size in zip(_DENSE, part.dense_shape(1), strict=True):
        if size > 1 and axis not in axes:
            raise KVTierError(f"axes is {paged.axes!r}, which lacks {axis!r}. The spec gives it a size of {size}.")
    return axes


def _tensors(
    pool: Any, name: str, axes: tuple[str, ...], sizes: dict[str, int]
) -> tuple[list[tuple[dict[str, int], str, Any]], tuple[str, ...]]:
    """Flatten a pool's lists. Return each tensor with its list indexes and its name, and the tensors' own axes."""
    found: list[tuple[dict[str, int], str, Any]] = [({}, name, pool)]
    while axes[0] in ("layer", "kv") and isinstance(found[0][2], list | tuple):
        for _, own_name, item in found:
            if not isinstance(item, list | tuple):
                raise KVTierError(f"{own_name} must be a list, as {found[0][1]} is, not {type(item).__name__}.")
            if len(item) != sizes[axes[0]]:
                raise KVTierError(f"{own_name} has {len(item)} entries, but its {axes[0]} axis needs {sizes[axes[0]]}.")
        found = [
            (at | {axes[0]: position}, f"{own_name}[{position}]", element)
            for at, own_name, item in found
            for position, element in enumerate(item)
        ]
        axes = axes[1:]
    return found, axes


def _check_storage(item: Any, name: str) -> None:
    if not isinstance(item, torch.Tensor):
        raise KVTierError(f"{name} must be a torch tensor, not {type(item).__name__}.")
    if not (item.is_cuda or item.is_cpu):
        raise KVTierError(f"{name} is on the device {item.device}. It must be on the CPU, or a CUDA or ROCm GPU.")
    if item.layout != torch.strided or item.is_nested:
        raise KVTierError(f"{name} is a sparse or nested tensor. It must be a dense one.")


def _check_form(
    item: torch.Tensor, name: str, axes: tuple[str, ...], sizes: dict[str, int], dtype: torch.dtype
) -> None:
    if item.dtype != dtype:
        raise KVTierError(f"{name} has dtype {item.dtype}, but the spec's dtype is {dtype}.")
    if item.ndim != len(axes) or any(
        sizes.get(axis, size) != size for axis, size in zip(axes, item.shape, strict=True)
    ):
        wanted = ", ".join(str(sizes.get(axis, f"{axis}s")) for axis in axes)
        raise KVTierError(f"{name} has shape {list(item.shape)}, but the spec needs [{wanted}] ({' '.join(axes)}).")


def _on_all_axes(values: Sequence[int], axes: tuple[str, ...], absent: int) -> tuple[int, ...]:
    return tuple(values[axes.index(axis)] if axis in axes else absent for axis in AXES)


def _in_pages(view: KVView, paged: Paged, axes: tuple[str, ...]) -> KVView:
    slots = view.page_tokens
    given = None if paged.page_tokens is None else whole_number(paged.page_tokens, "page_tokens")
    if "page" in axes:
        if given not in (None, slots):
            raise KVTierError(f"page_tokens is {given}, but the pool's pages have {slots} tokens.")
        return view
    if not given:
        raise KVTierError("A pool without a page axis needs page_tokens, 1 or more.")
    tensors = [LayerTensor(layer, kv, tensor, (*s[:2], s[3] * given, *s[3:])) for layer, kv, tensor, s in view.tensors]
    return KVView(view.name, tensors, (*view.shape[:2], slots // given, given, *view.shape[4:]), view.table)


def _check_memory(view: KVView, name: str, writable: bool) -> None:
    """Check that the tensors own enough memory. Copies go by address, past the checks that torch would make."""
    spans, overlaps = {}, False
    for strides in {own.strides for own in view.tensors}:
        span = 1
        for stride, size in sorted(zip(strides, view.shape, strict=True)):
            overlaps |= size > 1 and stride < span
            span += stride * (size - 1)
        spans[strides] = span
    addresses = {own.tensor.data_ptr() for own in view.tensors}
    if 0 in addresses or any(
        (tensor.storage_offset() + spans[strides]) * tensor.itemsize > tensor.untyped_storage().nbytes()
        for _, _, tensor, strides in view.tensors
    ):
        raise KVTierError(f"{name} has no memory of its own: its storage was freed, or it only wraps other tensors.")
    # An expanded tensor, or one tensor listed for every layer, cannot hold what a get writes.
    if writable and (overlaps or len(addresses) < len(view.tensors)):
        raise KVTierError(f"{name} is not writable: its elements share memory, as an expanded tensor's do.")
