"""G4: steady mixed traffic, in which every answer about a reused document is checked."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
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
_USES_PER_DOCUMENT = 16  # and then a document is replaced, so that what is written late in a soak is read back too
_SAVE_INTERVAL_S = 30.0
_FAILURE_PAUSE_S = 1.0


class SoakRunner:
    def __init__(self, soak: SoakState, client: OpenAIClient, prompts: Prompts, workload: Workload) -> None:
        self._soak, self._client, self._prompts, self._workload = soak, client, prompts, workload
        self._logprobs = False
        self._began_s: float | None = None
        """When the soak would have begun, had it never stopped."""

    async def run(self, save: Callable[[], Awaitable[None]], log: Log) -> None:
        soak = self._soak
        probe = await self._client.complete(self._prompts.of_words("logprobs", 8), 1, logprobs=True)
        self._logprobs = bool(probe.answer.tokens) or any(known.answer.tokens for known in soak.references.values())
        reporter = asyncio.create_task(self._report(save, log))
        try:
            missing = [number for number in range(self._workload.documents) if number not in soak.references]
            log(f"Soak: recording {len(missing)} reference answers by recompute")
            await closed_loop(missing, soak.concurrency, self._record_first)
            self._began_s = now_s() - soak.elapsed_s
            await closed_loop(self._steps(), soak.concurrency, self._step)
        finally:
            self._elapsed_s()
            reporter.cancel()
            await asyncio.wait([reporter])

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
            await asyncio.sleep(min(_FAILURE_PAUSE_S, soak.window_s))  # a server that is down refuses at once
        elif timed:
            latency = window.ttft.setdefault(mix, TtftSum())
            latency.requests += 1
            latency.sum_log_s += math.log(reply.ttft_s)

    async def _ask(self, document: int, tag: str) -> Reply:
        prompt = replace(self._prompts, tag=tag).question(document, self._workload.document_tokens, "soak")
        return await self._client.complete(prompt, self._workload.output_tokens, logprobs=self._logprobs)

    async def _record(self, document: int) -> Reply:
        """Each try has a tag of its own, since even one that failed may have left KV behind."""
        reply = await self._ask(document, tag := new_tag())
        if reply.error is None:
            # The first ones end at different times, or all would be replaced in the same pass.
            uses = (
                _USES_PER_DOCUMENT
                if document in self._soak.references
                else 1 + document * _USES_PER_DOCUMENT // self._workload.documents
            )
            self._soak.references[document] = ReferenceAnswer(tag=tag, answer=reply.answer, uses_left=uses)
        return reply

    def _check(self, reference: ReferenceAnswer, reply: Reply) -> bool:
        soak = self._soak
        soak.checked += 1
        if reply.cached_tokens is not None:
            mostly_cached = reply.cached_tokens * 2 >= self._workload.document_tokens
            soak.checked_from_cache = (soak.checked_from_cache or 0) + mostly_cached
        for tier, tokens in reply.cached_by_tier.items():
            soak.cached_by_tier[tier] = soak.cached_by_tier.get(tier, 0) + tokens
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
        soak = self._soak
        while True:
            await asyncio.sleep(min(_SAVE_INTERVAL_S, soak.planned_s / 10))
            progress = f"{format_value(self._elapsed_s(), 's')} of {format_value(soak.planned_s, 's')}"
            await save()
            log(
                f"Soak: {progress}, {soak.requests} requests, {soak.failed} failed, "
                f"{soak.checked} answers checked, {soak.wrong} wrong"
            )


def logprob_gap(reference: Answer, answer: Answer) -> float | None:
    """Return the least noise, in nats, that would explain the answer. None if there are no logprobs to go by."""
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
    gap = logprob_gap(reference, answer)
    return answer.text == reference.text if gap is None else gap <= tolerance


def _shift(chosen: Token, other: Token) -> float:
    """How far the chosen token's logprob is from what the other answer gave it."""
    if chosen.text in other.top:
        return abs(chosen.logprob - other.top[chosen.text])
    return abs(chosen.logprob - min(other.top.values()))  # it was no likelier than the last one listed
