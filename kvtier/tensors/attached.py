"""A serving loop's paged pool, checked once, and the views of it that a request's block tables give."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvtier.errors import KVTierError
from kvtier.keys import as_integers
from kvtier.limits import check_after
from kvtier.memory import gpu
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.paged import AXES, Paged
from kvtier.tensors.parts import PartViews
from kvtier.tensors.spec import Part
from kvtier.tensors.views import KVView, pool_view, with_table


class AttachedTensors:
    """The tensors of each part. For a spec with `parts`, each argument may be a mapping by their names."""

    def __init__(self, layout: BlockLayout, pool: Any, axes: Any, page_tokens: Any) -> None:
        self.layout = layout
        if layout.is_named and not isinstance(pool, Mapping):
            raise KVTierError(f"pool must map each part's name to its tensors, but is a {type(pool).__name__}.")
        pools = self._by_part(pool, "pool")
        axes = self._by_part(axes, "axes", is_optional=True)
        page_tokens = self._by_part(page_tokens, "page_tokens", is_optional=True)
        self.pools: dict[str, KVView] = {}
        for part in layout.parts:
            own_axes = " ".join(AXES) if axes[part.name] is None else axes[part.name]
            paged = Paged(pools[part.name], (), axes=own_axes, page_tokens=page_tokens[part.name])
            self.pools[part.name] = pool_view(paged, part, self._name("pool", part), writable=True)
        self.device = PartViews.on_one_device(layout, self.pools).device
        self.gpu = gpu.gpu_for(self.device)
        self._tensors = [own.tensor for view in self.pools.values() for own in view.tensors]
        self._addresses = self._addresses_now()

    def views(self, table: Any, stop: int, *, with_sides: bool = True) -> PartViews:
        """Return a request's view of each part, which must reach to token `stop`. Sides are windows and states."""
        if self._addresses_now() != self._addresses:
            raise KVTierError("The pool's memory has been freed or moved since it was attached. Attach it again.")
        if self.gpu is not None:
            self.gpu.check_not_capturing()
        if self.layout.states and not isinstance(table, Mapping):
            raise KVTierError("This model has a state, so table must map each part's name to its pages.")
        tables, views = self._by_part(table, "table"), {}
        for part in (part for part in self.layout.parts if with_sides or part.is_rows):
            name = self._name("table", part)
            view = views[part.name] = with_table(self.pools[part.name], part, tables[part.name], name, name)
            if not part.state and (room := view.tokens * part.every) < stop:
                raise KVTierError(f"{name} is too short: it has pages for {room} tokens, and {stop} need them.")
        return PartViews(self.layout, views)

    def listed(self, pages: Any) -> list[Any]:
        """Check pages that are to be handed back. Return their numbers, or for a mapping (part, page) pairs."""
        if not (self.layout.is_named and isinstance(pages, Mapping)):
            return _checked_pages(pages, "pages", max(pool.pages for pool in self.pools.values()))
        self._by_part(pages, "pages", is_optional=True)
        return [
            (name, page)
            for name, own in pages.items()
            for page in _checked_pages(own, f"pages[{name!r}]", self.pools[name].pages)
        ]

    def fence_for_load(self, after: Any) -> Any:
        """Check a load's `after=`, and return what its copies wait for.

        States are kept and reset on the current stream. So with those, the stream waits for the event, and the copies
        for the stream.
        """
        check_after(after, on_gpu=self.gpu is not None)
        if not self.layout.states:
            return after
        if self.gpu is not None and after is not None and after is not False:
            self.gpu.make_stream_wait([after])
        return None

    def hide_windows_before(self, views: PartViews, position: int) -> PartViews:
        """Leave out the pages with window rows that a request which began to compute at `position` need not have."""
        found = dict(views.by_name)
        for part in self.layout.parts:
            if part.window and (view := found.get(part.name)) is not None and view.table is not None:
                table = view.table.copy()
                table[: -(-max(position + 1 - part.window, 0) // view.page_tokens)] = -1
                found[part.name] = replace(view, table=table)
        return PartViews(self.layout, found)

    def _addresses_now(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._tensors]

    def _name(self, argument: str, part: Part) -> str:
        return f"{argument}[{part.name!r}]" if self.layout.is_named else argument

    def _by_part(self, given: Any, argument: str, *, is_optional: bool = False) -> dict[str, Any]:
        """Return each part's value. Anything but a mapping is the same for all."""
        names = [part.name for part in self.layout.parts]
        if not (self.layout.is_named and isinstance(given, Mapping)):
            return dict.fromkeys(names, given)
        if unknown := [name for name in given if name not in names]:
            listed = ", ".join(map(repr, names))
            raise KVTierError(f"{argument} has a part {unknown[0]!r}, which the spec lacks. Its parts are {listed}.")
        if not is_optional and (missing := [name for name in names if given.get(name) is None]):
            raise KVTierError(f"{argument} lacks the part {missing[0]!r}.")
        return {name: given.get(name) for name in names}


def _checked_pages(pages: Any, name: str, pool_pages: int) -> list[int]:
    numbers = as_integers(pages, name)
    listed: list[int] = numbers[numbers != -1].tolist()
    if listed and not 0 <= min(listed) <= max(listed) < pool_pages:
        outside = next(page for page in listed if not 0 <= page < pool_pages)
        raise KVTierError(f"{name} has the page {outside}, but the pool has pages 0 to {pool_pages - 1}.")
    if len(set(listed)) < len(listed):
        raise KVTierError(f"{name} names a page twice, which would then come back twice. Pad a table with -1.")
    return listed
