"""Gate G4: steady mixed traffic, in which every answer about a reused document is checked.

A document's first answer is recomputed, and becomes the reference for the later answers, which may come from cached KV.
All progress is kept in a `SoakState`, so that an interrupted soak can be resumed.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count

from kvtier.tools.gate.client import OpenAIClient, Reply, now_s
from kvtier.tools.gate.config import Mix, Workload
from kvtier.tools.gate.load import Log, closed_loop
from kvtier.tools.gate.prompts import Prompts, new_tag
from kvtier.tools.gate.results import (
    MAX_EXAMPLES,
    Answer,
    ReferenceAnswer,
    SoakState,
    Token,
    TtftSum,
    WrongAnswer,
    format_value,
)

_MIX_CYCLE: tuple[Mix, ...] = (*(("reuse", "short", "reuse") * 5), "long")
_USES_PER_DOCUMENT = 16
"""A document is replaced after this many uses, so that KV written late in a soak is read back too."""
_SAVE_INTERVAL_S = 30.0
_FAILURE_PAUSE_S = 1.0


class SoakRunner:
    """Sends a soak's traffic, and records the results in its `SoakState`."""

    def __init__(self, soak: SoakState, client: OpenAIClient, prompts: Prompts, workload: Workload) -> None:
        self._soak, self._client, self._prompts, self._workload = soak, client, prompts, workload
        self._logprobs = False
        self._began_s: float | None = None
        """The loop's time at which the soak would have begun, had it never been interrupted."""

    async def run(self, save: Callable[[], Awaitable[None]], log: Log) -> None:
        soak = self._soak
        probe = await self._client.complete(self._prompts.of_words("logprobs", 8), 1, logprobs=True)
        self._logprobs = bool(probe.answer.tokens) or any(known.answer.tokens for known in soak.references.values())
        reporter = asyncio.create_task(self._report(save, log))
        try:
            missing = [number for number in range(self._workload.documents) if number not in soak.references]
            log(f"Soak: recording {len(missing)} reference answers by recompute")
            await closed_loop(missing, soak.concurrency, self._record_first)
            await self._client.take_cached_by_tier()  # what came before the soak does not count
            self._began_s = now_s() - soak.elapsed_s
            await closed_loop(self._steps(), soak.concurrency, self._step)
        finally:
            self._elapsed_s()
            reporter.cancel()
            await asyncio.wait([reporter])
        self._count_tiers(await self._client.take_cached_by_tier())

    def _count_tiers(self, cached_by_tier: Mapping[str, int]) -> None:
        for tier, tokens in cached_by_tier.items():
            self._soak.cached_by_tier[tier] = self._soak.cached_by_tier.get(tier, 0) + tokens

    def _elapsed_s(self) -> float:
        if self._began_s is not None:
            self._soak.elapsed_s = now_s() - self._began_s
        return self._soak.elapsed_s

    def _steps(self) -> Iterator[int]:
        for step in count():
            if self._elapsed_s() >= self._soak.planned_s:
                return
            yield step

    async def _record_first(self, document: int) -> None:
        self._soak.count((await self._record(document)).error)

    async def _step(self, step: int) -> None:
        soak, mix = self._soak, _MIX_CYCLE[step % len(_MIX_CYCLE)]
        timed, wrong = True, False
        if mix == "reuse":
            document, soak.next_document = soak.next_document, (soak.next_document + 1) % self._workload.documents
            if (reference := soak.references.get(document)) and reference.uses_left > 0:
                reference.uses_left -= 1
                reply = await self._ask(document, reference.tag)
                wrong = reply.error is None and not self._check(reference, reply)
            else:
                reply, timed = await self._record(document), False
        else:
            prompt = self._prompts.text(f"soak {step}", self._workload.tokens(mix))
            reply = await self._client.complete(prompt, self._workload.output_tokens)
        soak.count(reply.error)
        window = soak.window_at(self._elapsed_s())
        window.requests += 1
        window.wrong += wrong
        if reply.error is not None:
            window.failed += 1
            await asyncio.sleep(min(_FAILURE_PAUSE_S, soak.window_s))  # do not spin on a server that is down
        elif timed:
            latency = window.ttft.setdefault(mix, TtftSum())
            latency.requests += 1
            latency.sum_log_s += math.log(reply.ttft_s)

    async def _ask(self, document: int, tag: str) -> Reply:
        prompt = replace(self._prompts, tag=tag).question(document, self._workload.document_tokens, "soak")
        return await self._client.complete(prompt, self._workload.output_tokens, logprobs=self._logprobs)

    async def _record(self, document: int) -> Reply:
        """Ask about a document under a new tag, and keep the answer as its reference.

        Every attempt gets a new tag, since even one that failed may have left KV in the cache.
        """
        reply = await self._ask(document, tag := new_tag())
        if reply.error is None:
            # The first references get staggered lifetimes, so that they are not all replaced in the same pass.
            uses = (
                _USES_PER_DOCUMENT
                if document in self._soak.references
                else 1 + document * _USES_PER_DOCUMENT // self._workload.documents
            )
            self._soak.references[document] = ReferenceAnswer(tag=tag, answer=reply.answer, uses_left=uses)
        return reply

    def _check(self, reference: ReferenceAnswer, reply: Reply) -> bool:
        """Compare a reply with its reference and count the outcome. Return whether they match."""
        soak = self._soak
        soak.checked += 1
        if reply.cached_tokens is not None:
            mostly_cached = reply.cached_tokens * 2 >= self._workload.document_tokens
            soak.checked_from_cache = (soak.checked_from_cache or 0) + mostly_cached
        self._count_tiers(reply.cached_by_tier)
        if (gap := logprob_gap(reference.answer, reply.answer)) is not None:
            soak.largest_logprob_gap = max(soak.largest_logprob_gap or 0.0, gap)
        if answers_match(reference.answer, reply.answer, soak.logprob_tolerance):
            return True
        soak.wrong += 1
        if len(soak.wrong_examples) < MAX_EXAMPLES:
            expected, got = self._client.sanitize(reference.answer.text), self._client.sanitize(reply.answer.text)
            soak.wrong_examples.append(WrongAnswer(at_s=self._elapsed_s(), expected=expected, got=got, logprob_gap=gap))
        return False

    async def _report(self, save: Callable[[], Awaitable[None]], log: Log) -> None:
        """Save the state and show progress, at intervals, until cancelled."""
        soak = self._soak
        while True:
            await asyncio.sleep(min(_SAVE_INTERVAL_S, soak.planned_s / 10))
            progress = f"{format_value(self._elapsed_s(), 's')} of {format_value(soak.planned_s, 's')}"
            if self._began_s is not None:
                self._count_tiers(await self._client.take_cached_by_tier())
            await save()
            log(
                f"Soak: {progress}, {soak.requests} requests, {soak.failed} failed, "
                f"{soak.checked} answers checked, {soak.wrong} wrong"
            )


def logprob_gap(reference: Answer, answer: Answer) -> float | None:
    """Return the smallest logprob noise, in nats, that would explain the difference between two answers.

    On a GPU, the same prompt gives slightly different logits in another batch, or when its prefill is split
    differently. Where two tokens nearly tie, greedy decoding may then take the other one, and all later tokens rightly
    differ. So answers are compared only up to and including the first token at which they differ.

    Returns None if the logprobs are missing or cannot be compared.
    """
    if not reference.tokens or not answer.tokens:
        return None
    gap = 0.0
    for expected, got in zip(reference.tokens, answer.tokens, strict=False):
        if got.text != expected.text:
            if not (expected.top and got.top):
                return None
            return max(gap, _shift(got, expected), _shift(expected, got))
        gap = max(gap, abs(got.logprob - expected.logprob))
    return gap if len(reference.tokens) == len(answer.tokens) else None


def answers_match(reference: Answer, answer: Answer, tolerance: float) -> bool:
    """Compare two answers by their logprobs if possible, and otherwise by their text."""
    gap = logprob_gap(reference, answer)
    return answer.text == reference.text if gap is None else gap <= tolerance


def _shift(chosen: Token, other: Token) -> float:
    """Return how far the chosen token's logprob is from the logprob that the other answer gave that token."""
    if chosen.text in other.top:
        return abs(chosen.logprob - other.top[chosen.text])
    return abs(chosen.logprob - min(other.top.values()))  # an unlisted token is at most this likely
