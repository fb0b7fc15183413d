"""Self-contained HTML reports, and their plots."""

import importlib.util

from kvtier.errors import KVTierError


def require_plots() -> None:
    """Call it before the work whose result is to be drawn."""
    if importlib.util.find_spec("matplotlib") is None:
        raise KVTierError("Plots need matplotlib. Install kvtier with its extra: kvtier[plots].")
