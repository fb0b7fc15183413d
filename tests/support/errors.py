"""Raising an exception that kvtier does not expect, at a chosen call of one of its functions."""

import functools
import inspect


class Injected(Exception):
    pass


class Injector:
    """A point is a class or a module, and the name of a function in it."""

    def __init__(self, monkeypatch, points):
        self._point, self._calls_left, self._has_fired = None, 0, False
        for point in points:
            monkeypatch.setattr(*point, self._wrap(point, getattr(*point)))

    def arm(self, point, calls):
        """Let so many calls pass, and raise in place of the next."""
        self._point, self._calls_left, self._has_fired = point, calls, False

    def disarm(self):
        """Return whether it has raised."""
        has_fired, self._point, self._has_fired = self._has_fired, None, False
        return has_fired

    def _pass(self, point):
        if point == self._point:
            self._calls_left -= 1
            if self._calls_left < 0:
                self._point, self._has_fired = None, True
                raise Injected(point[1])

    def _wrap(self, point, function):
        async def waiting(*arguments, **options):
            self._pass(point)
            return await function(*arguments, **options)

        def plain(*arguments, **options):
            self._pass(point)
            return function(*arguments, **options)

        wrapper = waiting if inspect.iscoroutinefunction(function) else plain
        return functools.wraps(function, updated=())(wrapper)
