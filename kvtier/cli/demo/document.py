"""The demo's document, a made-up survey of an island, and questions about it."""

import random
from collections.abc import Iterator
from itertools import count

_FACTS = (
    "The lighthouse on the island is painted red.",
    "The ferry to the island leaves every Tuesday.",
    "The main crop of the island is barley.",
    "The bridge on the island is made of stone.",
    "The most common bird on the island is the puffin.",
)
QUESTIONS = (
    "What colour is the lighthouse painted?",
    "On which day does the ferry leave?",
    "What is the main crop of the island?",
    "What is the bridge made of?",
    "What is the most common bird on the island?",
)

_PLACES = ("north cliff", "harbour", "salt marsh", "old quarry", "west beach", "pine wood", "high pasture")
_WEATHER = ("calm", "foggy", "windy", "clear", "wet", "cold")
_FINDS = ("seals", "fallen trees", "broken fences", "rock pools", "stray sheep", "new springs")


INTRODUCTION = "Survey of the island.\n\n" + "\n".join(_FACTS) + "\n\nDaily log.\n"


def log_lines() -> Iterator[str]:
    """Yield the same endless log every time."""
    rng = random.Random(0)
    for day in count(1):
        weather, place, found = rng.choice(_WEATHER), rng.choice(_PLACES), rng.choice(_FINDS)
        yield f"Day {day} was {weather}. At the {place}, the survey counted {rng.randint(2, 40)} {found}.\n"
