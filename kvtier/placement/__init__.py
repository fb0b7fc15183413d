"""Placement strategies, one to a file."""

from kvtier.placement.base import Placement
from kvtier.placement.lifetime import by_lifetime
from kvtier.placement.none import together
from kvtier.placement.phase import by_phase
from kvtier.placement.prompt import by_prompt
from kvtier.placement.worker import by_worker

STRATEGIES: dict[str, Placement] = {
    "lifetime": by_lifetime,
    "none": together,
    "phase": by_phase,
    "prompt": by_prompt,
    "worker": by_worker,
}
