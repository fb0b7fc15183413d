"""How many bytes a device may have in flight.

What is in flight cannot be overtaken. A wide window fills the device, and a narrow one lets a newcomer through
soon. So the window is wide until a caller has to queue behind others, and then for a while it is no wider than
that caller's own transfer: nobody waits behind much more than they asked for.
"""

from kvtier.transfer.flow import Flow, Priority

_NARROW_FOR_S = 1.0


class InFlightWindow:
    """The bound on the bytes in flight. Both directions of a drive share one."""

    def __init__(self, widest_bytes: int, *, narrowest_bytes: int | None = None, spare_bytes: int = 0) -> None:
        """`spare_bytes` is further room for waited flows that are no larger than the window."""
        self.widest_bytes = widest_bytes
        self.narrowest_bytes = widest_bytes if narrowest_bytes is None else narrowest_bytes
        self.in_flight_bytes = 0
        self._spare_bytes = spare_bytes
        self._narrow_bytes, self._narrow_until_s = widest_bytes, 0.0

    def width_bytes(self, now_s: float) -> int:
        return self._narrow_bytes if now_s < self._narrow_until_s else self.widest_bytes

    def is_narrowed(self, now_s: float) -> bool:
        return self.width_bytes(now_s) < self.widest_bytes

    def limit_bytes(self, flow: Flow, now_s: float) -> int:
        width_bytes = self.width_bytes(now_s)
        if self._spare_bytes and flow.priority is Priority.WAITED and flow.size_bytes <= width_bytes:
            return self.widest_bytes + self._spare_bytes
        return width_bytes

    def notice(self, flow: Flow, now_s: float) -> None:
        """Learn that somebody waits for a flow."""
        fitting_bytes = max(flow.size_bytes, self.narrowest_bytes)
        if self.in_flight_bytes > flow.size_bytes and fitting_bytes <= self.width_bytes(now_s):
            self._narrow_bytes, self._narrow_until_s = fitting_bytes, now_s + _NARROW_FOR_S
