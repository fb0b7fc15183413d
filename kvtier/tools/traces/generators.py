"""Synthetic traffic from a seed, for users who have no trace yet. Each generator's docstring describes its model."""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice
from random import Random
from typing import NamedTuple

from kvtier.tools.traces.trace import Trace, TraceBuilder

TextPiece = tuple[str, int]
"""A piece of text, as a name and a token count. A given name always follows the same preceding text."""

_MAX_CHAT_TOKENS = 128 * 1024


class GeneratedRequest(NamedTuple):
    """One synthetic request, whose prompt is a list of named pieces of text."""

    arrival_s: float
    prompt: list[TextPiece]
    output_tokens: int


def document_qa(rng: Random) -> Iterator[GeneratedRequest]:
    """Questions on 381 documents of 2,000 to 8,500 tokens, chosen by Zipf's law. Ranks are drawn anew every 512."""
    documents = [(f"document {number}", rng.randint(2000, 8500)) for number in range(381)]
    weights = _zipf(len(documents))
    for number, arrival_s in enumerate(_arrivals(rng, 2)):
        if not number % 512:
            rng.shuffle(documents)
        (document,) = rng.choices(documents, cum_weights=weights)
        yield GeneratedRequest(arrival_s, [document, (f"question {number}", rng.randint(16, 80))], _tokens(rng, 32))


def chat(rng: Random) -> Iterator[GeneratedRequest]:
    """Conversations under 16 system prompts. A quarter open with a document. Each has its own pace and length."""
    systems, weights = _texts(rng, "system", 16, 600), _zipf(16)

    def conversation(name: str, arrival_s: float) -> Iterator[GeneratedRequest]:
        prompt = rng.choices(systems, cum_weights=weights)
        if rng.random() < 0.25:
            prompt.append((f"{name} document", _tokens(rng, 6000)))
        goes_on, pause_s = rng.betavariate(2, 1.5), rng.lognormvariate(math.log(60), 0.7)
        for turn in count():
            prompt = [*prompt, (f"{name} message {turn}", _tokens(rng, 120))]
            yield GeneratedRequest(arrival_s, prompt, answer_tokens := _tokens(rng, 350))
            prompt = [*prompt, (f"{name} answer {turn}", answer_tokens)]
            arrival_s += answer_tokens / 40 + pause_s * rng.lognormvariate(0, 0.9)
            if rng.random() > goes_on or sum(tokens for _, tokens in prompt) > _MAX_CHAT_TOKENS:
                return

    return _interleaved(conversation, _arrivals(rng, 1))


def short(rng: Random) -> Iterator[GeneratedRequest]:
    """Many requests of a few hundred tokens, which share nothing but one of 16 system prompts."""
    systems, weights = _texts(rng, "system", 16, 200), _zipf(16)
    for number, arrival_s in enumerate(_arrivals(rng, 20)):
        prompt = [*rng.choices(systems, cum_weights=weights), (f"message {number}", _tokens(rng, 300))]
        yield GeneratedRequest(arrival_s, prompt, _tokens(rng, 64))


def long(rng: Random) -> Iterator[GeneratedRequest]:
    """A few documents of 16,000 to 100,000 tokens. After each question, another follows with a chance of 0.4."""

    def reading(name: str, arrival_s: float) -> Iterator[GeneratedRequest]:
        document = name, rng.randint(16_000, 100_000)
        for turn in count():
            yield GeneratedRequest(
                arrival_s, [document, (f"{name} question {turn}", _tokens(rng, 60))], _tokens(rng, 300)
            )
            arrival_s += rng.lognormvariate(math.log(120), 1)
            if rng.random() > 0.4:
                return

    return _interleaved(reading, _arrivals(rng, 0.1))


def reuse(rng: Random) -> Iterator[GeneratedRequest]:
    """Questions on 200 documents of 8,192 tokens, each as likely as any other."""
    for number, arrival_s in enumerate(_arrivals(rng, 4)):
        prompt = [(f"document {rng.randrange(200)}", 8192), (f"question {number}", _tokens(rng, 100))]
        yield GeneratedRequest(arrival_s, prompt, _tokens(rng, 64))


GENERATORS: dict[str, tuple[Callable[[Random], Iterator[GeneratedRequest]], int]] = {
    "document-qa": (document_qa, 3072),
    "chat": (chat, 12_000),
    "short": (short, 12_000),
    "long": (long, 2000),
    "reuse": (reuse, 6000),
}
"""Each generator by name, with its default number of requests."""


def generate(name: str, *, block_tokens: int = 256, requests: int | None = None, seed: int = 0) -> Trace:
    make, default_requests = GENERATORS[name]
    builder = TraceBuilder()
    for arrival_s, prompt, output_tokens in islice(make(Random(seed)), requests or default_requests):
        ids: list[str] = []  # a block's id is the name of the piece in which it ends
        for (piece, _), end in zip(prompt, accumulate(tokens for _, tokens in prompt), strict=True):
            ids += [piece] * (end // block_tokens - len(ids))
        builder.add(arrival_s, end, output_tokens, ids)
    return builder.build(f"generated:{name}", block_tokens)


def _arrivals(rng: Random, per_s: float) -> Iterator[float]:
    return accumulate(rng.expovariate(per_s) for _ in count())


def _zipf(ranks: int) -> list[float]:
    """Return cumulative weights by Zipf's law."""
    return list(accumulate(1 / rank for rank in range(1, ranks + 1)))


def _tokens(rng: Random, median: int) -> int:
    """Draw a length from a log-normal distribution."""
    return math.ceil(rng.lognormvariate(math.log(median), 0.8))


def _texts(rng: Random, name: str, number: int, median_tokens: int) -> list[TextPiece]:
    return [(f"{name} {each}", _tokens(rng, median_tokens)) for each in range(number)]


def _interleaved(
    session: Callable[[str, float], Iterator[GeneratedRequest]], starts_s: Iterator[float]
) -> Iterator[GeneratedRequest]:
    """Start a session at each of `starts_s`, and yield the requests of all sessions in order of arrival."""
    due: list[GeneratedRequest] = []
    for number, start_s in enumerate(starts_s):
        while due and due[0].arrival_s <= start_s:
            yield heapq.heappop(due)
        for request in session(f"session {number}", start_s):
            heapq.heappush(due, request)
