"""G4: steady mixed traffic, in which every answer about a reused document is checked."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from itertools import count

from kvtier.tools.gate.client import OpenAIClient, Reply, now_s
from kvtier.tools.gate.config import Mix, Workload
from kvtier.tools.gate.load import Say, each
from kvtier.tools.gate.prompts import Prompts, new_tag
from kvtier.tools.gate.results import MAX_EXAMPLES, Answer, Latency, Reference, Soak, Token, WrongAnswer, quantity

_CYCLE: tuple[Mix, ...] = (*(("reuse", "short", "reuse") * 5), "long")
_USES = 16  # and then a document is replaced, so that what is written late in a soak is read back too
_LONGEST_UNSAVED_S = 30.0
_LONGEST_PAUSE_S = 1.0


class Soaker:
    def __init__(self, soak: Soak, client: OpenAIClient, prompts: Prompts, workload: Workload) -> None:
        self._soak, self._client, self._prompts, self._workload = soak, client, prompts, workload
        self._logprobs = False
        self._began_s: float | None = None
        """When the soak would have begun, had it never stopped."""

    async def run(self, save: Callable[[], Awaitable[None]], say: Say) -> None:
        soak = self._soak
        probe = await self._client.complete(self._prompts.of_words("logprobs", 8), 1, logprobs=True)
        self._logprobs = bool(probe.answer.tokens) or any(known.answer.tokens for known in soak.references.values())
        reporter = asyncio.create_task(self._report(save, say))
        try:
            missing = [number for number in range(self._workload.documents) if number not in soak.references]
            say(f"Soak: recording {len(missing)} reference answers by recompute")
            await each(missing, soak.concurrency, self._prime)
            self._began_s = now_s() - soak.elapsed_s
            await each(self._steps(), soak.concurrency, self._step)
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

    async def _prime(self, document: int) -> None:
        self._soak.count((await self._record(document)).error)

    async def _step(self, step: int) -> None:
        soak, mix = self._soak, _CYCLE[step % len(_CYCLE)]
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
            await asyncio.sleep(min(_LONGEST_PAUSE_S, soak.window_s))  # a server that is down refuses at once
        elif timed:
            latency = window.ttft.setdefault(mix, Latency())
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
            uses = _USES if document in self._soak.references else 1 + document * _USES // self._workload.documents
            self._soak.references[document] = Reference(tag=tag, answer=reply.answer, uses_left=uses)
        return reply

    def _check(self, reference: Reference, reply: Reply) -> bool:
        soak = self._soak
        soak.checked += 1
        if reply.cached_tokens is not None:
            mostly_cached = reply.cached_tokens * 2 >= self._workload.document_tokens
            soak.checked_from_cache = (soak.checked_from_cache or 0) + mostly_cached
        for tier, tokens in reply.cached_by_tier.items():
            soak.cached_by_tier[tier] = soak.cached_by_tier.get(tier, 0) + tokens
        if (gap := logprob_gap(reference.answer, reply.answer)) is not None:
            soak.largest_logprob_gap = max(soak.largest_logprob_gap or 0.0, gap)
        if is_right(reference.answer, reply.answer, soak.logprob_tolerance):
            return True
        soak.wrong += 1
        if len(soak.wrong_examples) < MAX_EXAMPLES:
            expected, got = self._client.shown(reference.answer.text), self._client.shown(reply.answer.text)
            soak.wrong_examples.append(WrongAnswer(at_s=self._elapsed_s(), expected=expected, got=got, logprob_gap=gap))
        return False

    async def _report(self, save: Callable[[], Awaitable[None]], say: Say) -> None:
        soak = self._soak
        while True:
            await asyncio.sleep(min(_LONGEST_UNSAVED_S, soak.planned_s / 10))
            progress = f"{quantity(self._elapsed_s(), 's')} of {quantity(soak.planned_s, 's')}"
            await save()
            say(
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


def is_right(reference: Answer, answer: Answer, tolerance: float) -> bool:
    gap = logprob_gap(reference, answer)
    return answer.text == reference.text if gap is None else gap <= tolerance


def _shift(chosen: Token, other: Token) -> float:
    """How far the chosen token's logprob is from what the other answer gave it."""
    if chosen.text in other.top:
        return abs(chosen.logprob - other.top[chosen.text])
    return abs(chosen.logprob - min(other.top.values()))  # it was no likelier than the last one listed
