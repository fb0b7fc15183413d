"""What each of an FDP drive's placement handles is for, and how many streams a store can afford."""

from typing import NamedTuple, Self

DEFAULT_HANDLE = 0
"""Where a drive puts every write that names no handle, or a wrong one. So it is never leased."""

MAX_STREAMS = 128
SEGMENTS_PER_STREAM = 8
"""An open segment is half empty on average, and all of them must fit in the room that eviction leaves free."""


class Roles(NamedTuple):
    """Which handles take a store's index pages, its rewrites, and its streams."""

    index_handle: int
    reclaim_handle: int
    stream_handles: range

    @classmethod
    def of(cls, handles: int) -> Self:
        """With fewer than four handles, first the index and then reclaim make do with the default one."""
        if handles >= 4:
            return cls(1, 2, range(3, min(handles, 3 + MAX_STREAMS)))
        if handles == 3:
            return cls(DEFAULT_HANDLE, 1, range(2, 3))
        return cls(DEFAULT_HANDLE, DEFAULT_HANDLE, range(1, handles))

    def streams(self, segments: int) -> int:
        return min(max(segments // SEGMENTS_PER_STREAM, 1), len(self.stream_handles) or MAX_STREAMS)

    def choices(self, stream: int, streams: int) -> list[int]:
        """Return a stream's own handle, and then the other streams', from the end that strategies use least."""
        return [*self.stream_handles[stream : stream + 1], *reversed(self.stream_handles[:streams])]

    def last_resorts(self, streams: int) -> list[int]:
        """Return the handles that the store is too small to use as a rule, and last the default one."""
        return [*self.stream_handles[streams:], DEFAULT_HANDLE]

    def role(self, handle: int) -> str:
        own = {self.index_handle: "index", self.reclaim_handle: "reclaim", DEFAULT_HANDLE: "default"}
        return own.get(handle, "stream")
