"""Where a host pool's pages lie in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvtier import KVTierError, Regions


class HostPool:
    """One of SGLang's host pools. Its pages are copied in place if it gives their addresses, or else as flat copies."""

    def __init__(self, name: str, host: Any, *, in_place: bool) -> None:
        self.name, self.host = name, host
        self.page_slots = int(getattr(host, "storage_page_span", None) or host.page_size)
        self.form = "pieces" if in_place and self._has_addresses() else "flat"
        """The order of a stored page's bytes. This word goes into the keys."""

    @property
    def dtype(self) -> str:
        """Only bfloat16 is packed. All other pages are plain bytes to kvtier."""
        return "bfloat16" if getattr(self.host, "dtype", None) is torch.bfloat16 else "uint8"

    @property
    def page_bytes(self) -> int:
        return int(self.host.size_per_token) * self.page_slots

    def probe(self) -> None:
        """Raise if the pool cannot give a page, so that it fails the start rather than every call."""
        try:
            self.source(torch.arange(self.page_slots), 1)
        except Exception as error:
            raise KVTierError(f"SGLang's {type(self.host).__name__} cannot go to storage: {error}") from error

    def source(self, indices: Any, pages: int) -> Regions | list[Any]:
        if self.form == "pieces":
            return self._regions(indices, pages)
        return flat_buffers([self.host.get_data_page(index) for index in self._starts(indices, pages)])

    def dest(self, indices: Any, pages: int) -> tuple[Regions | list[Any], list[Any]]:
        """Return where to read to, and the flat pages that must then be `deliver`ed, if any."""
        if self.form == "pieces":
            return self._regions(indices, pages), []
        flat = [self.host.get_dummy_flat_data_page() for _ in self._starts(indices, pages)]
        return flat_buffers(flat), flat

    def deliver(self, indices: Any, flat: Sequence[Any], loaded: Sequence[bool]) -> None:
        if flat:
            for index, page, is_loaded in zip(self._starts(indices, len(flat)), flat, loaded, strict=True):
                if is_loaded:
                    self.host.set_from_flat_data_page(index, page)

    def _has_addresses(self) -> bool:
        try:
            return bool(self.host.get_page_buffer_meta(torch.arange(self.page_slots)))
        except (AttributeError, NotImplementedError, ValueError):
            return False

    def _regions(self, indices: Any, pages: int) -> Regions:
        self._check(indices, pages)
        addresses, lengths = (np.array(numbers, np.int64) for numbers in self.host.get_page_buffer_meta(indices))
        return Regions(addresses.reshape(pages, -1), lengths.reshape(pages, -1), keep=self.host)

    def _starts(self, indices: Any, pages: int) -> list[int]:
        self._check(indices, pages)
        starts: list[int] = indices[:: self.page_slots].tolist()
        return starts

    def _check(self, indices: Any, pages: int) -> None:
        if len(indices) != pages * self.page_slots:
            raise KVTierError(f"{pages} pages of {self.name} need {pages * self.page_slots} slots, not {len(indices)}.")


def flat_buffers(pages: Sequence[Any]) -> list[Any]:
    """Return flat pages as buffers. The page of a pool that only stands for others is empty, and becomes one byte."""
    return [page.contiguous() if page.numel() else torch.zeros(1, dtype=torch.uint8) for page in pages]
