"""The notes in a `KVCache`'s events, which say what each chunk was computed from. They are never stored."""

import copy
import json
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvtier.keys import TOKEN_BYTES, Digest, Media


class ChunkNotes:
    """Makes the note of each chunk of one prompt: a JSON object with `tokens`, and perhaps `adapter` and `media`."""

    def __init__(self, packed: memoryview, chunk_tokens: int, adapter: Digest | None, media: Media | None) -> None:
        """The arguments have been checked."""
        self.packed = bytearray(packed)
        """The prompt's tokens. A request adds its output."""
        self._chunk_tokens, self._adapter = chunk_tokens, adapter
        self._media: dict[int, list[tuple[str, int]]] = {}  # by the chunk in which each begins, with its offset there
        listed = () if media is None else [media] if isinstance(media, str | bytes) else media
        for position, medium in listed.items() if isinstance(listed, Mapping) else [(0, own) for own in listed]:
            chunk, offset = divmod(operator.index(position), chunk_tokens)
            self._media.setdefault(chunk, []).append((_as_text(medium), offset))

    def up_to(self, tokens: int) -> "ChunkNotes":
        notes = copy.copy(self)
        notes.packed = self.packed[: tokens * TOKEN_BYTES]
        return notes

    def __call__(self, chunk: int) -> bytes:
        step = self._chunk_tokens * TOKEN_BYTES
        note: dict[str, Any] = {"tokens": np.frombuffer(self.packed[chunk * step : (chunk + 1) * step], "<u4").tolist()}
        if self._adapter is not None:
            note["adapter"] = _as_text(self._adapter)
        if chunk in self._media:
            note["media"] = self._media[chunk]
        return json.dumps(note, separators=(",", ":")).encode()


def _as_text(named: Digest) -> str:
    return named.hex() if isinstance(named, bytes) else named
