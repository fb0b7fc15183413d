"""Overload control: what to give up while a link stays saturated, and when to take it back."""

from typing import NamedTuple


class OverloadLevel(NamedTuple):
    """What is held back at one level."""

    description: str
    throttled: bool
    """Background moves get less of a contended link, and prefetch less RAM."""
    fewer_long: bool
    fewer_short: bool


LEVELS = (
    OverloadLevel("nothing is held back", False, False, False),
    OverloadLevel("background moves get less", True, False, False),
    OverloadLevel(
        "background moves get less, and half as many long loads or long-context slots are allowed", True, True, False
    ),
    OverloadLevel(
        "background moves get less, long loads are halved, and with long-context slots so are all requests",
        True,
        True,
        True,
    ),
)


class OverloadController:
    """Raises or lowers the level by one after each whole period of saturation or of recovery."""

    def __init__(self, enter_share: float, enter_after_s: float, recover_share: float, recover_after_s: float) -> None:
        self.level = 0
        self.steps = {"worse": 0, "better": 0}
        self._enter_share, self._recover_share = enter_share, recover_share
        self._needed_s = {1: enter_after_s, -1: recover_after_s}
        self._direction, self._lasted_s = 0, 0.0

    def observe(self, saturation: float, elapsed_s: float) -> int:
        """Take the share of the last `elapsed_s` in which callers queued for a link. Return the change of level."""
        direction = 1 if saturation >= self._enter_share else -1 if saturation <= self._recover_share else 0
        self._lasted_s = elapsed_s + (self._lasted_s if direction == self._direction else 0.0)
        self._direction = direction
        if not direction or self._lasted_s < self._needed_s[direction] or not 0 <= self.level + direction < len(LEVELS):
            return 0
        self.level += direction
        self.steps["worse" if direction > 0 else "better"] += 1
        self._lasted_s = 0.0
        return direction
