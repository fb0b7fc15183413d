"""Measures of work that do not depend on the machine's speed."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def lines_run():
    """Count the lines of kvtier's Python that this thread runs."""
    lines, before = SimpleNamespace(count=0), sys.gettrace()

    def count(frame, event, argument):
        lines.count += event == "line"
        return count

    sys.settrace(lambda frame, *_: count if frame.f_globals.get("__name__", "").startswith("kvtier") else None)
    try:
        yield lines
    finally:
        sys.settrace(before)
