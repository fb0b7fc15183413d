"""Gates G2 and G3: sends the three mixes to the baseline and the candidate, in alternating rounds.

Both servers get the same words in the same order. A failed request counts as a slow one.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice, product
from typing import TypeVar

import numpy as np

from kvtier.tools.gate.client import OpenAIClient, Reply, now_s
from kvtier.tools.gate.config import MIXES, Mix, Workload
from kvtier.tools.gate.prompts import Prompts
from kvtier.tools.gate.results import Round, Side, format_value

T = TypeVar("T")
Log = Callable[[str], None]
"""A callback that shows a line of progress."""


@dataclass(frozen=True, slots=True)
class LoadTarget:
    """A server under load: its client, its prompts, and the `Side` that collects its results."""

    name: str
    client: OpenAIClient
    prompts: Prompts
    side: Side


async def closed_loop(items: Iterable[T], clients: int, work: Callable[[T], Awaitable[None]]) -> None:
    """Run `work` on every item with this many concurrent clients. Each takes the next item as soon as it is free."""
    queue = iter(items)

    async def client() -> None:
        for item in queue:
            await work(item)

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())


async def measure(targets: list[LoadTarget], workload: Workload, max_errors: float, log: Log) -> None:
    """Run all rounds, and add each to its side as it ends. Stop early if a server has stopped answering."""
    steps, total = count(1), len(MIXES) * workload.rounds * len(workload.concurrency) * len(targets)
    for mix in MIXES:
        for target in targets:
            await _warm_up(target, mix, workload, log)
        serial = 0
        for number, clients in product(range(workload.rounds), workload.concurrency):
            numbers = range(serial, serial := serial + clients * workload.requests(mix))
            # The sides take turns to go first, which cancels any steady drift in the machine's speed.
            for target in targets[:: -1 if number % 2 else 1]:
                prompts = list(_prompts(target.prompts, mix, workload, numbers))
                await target.client.take_cached_by_tier()
                began_s = now_s()
                replies = await _send(target, prompts, clients, workload.output_tokens)
                result = summarise(mix, clients, replies, now_s() - began_s, workload.timeout_s)
                result.cached_by_tier |= await target.client.take_cached_by_tier()
                target.side.rounds.append(result)
                log(f"[{next(steps)}/{total}] {mix} x{clients}, round {number + 1}, {target.name}: {_brief(result)}")
                if result.failed == result.requests and target.side.failed_share > max_errors:
                    log(f"The {target.name} answered nothing in that round ({replies[-1].error}). Stopping there.")
                    return


def summarise(mix: Mix, clients: int, replies: list[Reply], took_s: float, timeout_s: float) -> Round:
    """Reduce a round's replies to its figures.

    A failed request counts as having waited for the whole timeout and produced nothing, so failing fast gains nothing.
    """
    p50_s, p95_s = np.percentile([reply.ttft_s if reply.error is None else timeout_s for reply in replies], [50, 95])
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    return Round(
        mix=mix,
        concurrency=clients,
        requests=len(replies),
        failed=sum(reply.error is not None for reply in replies),
        ttft_p50_s=p50_s,
        ttft_p95_s=p95_s,
        output_tokens_per_s=sum(reply.output_tokens for reply in replies) / took_s,
        prompt_tokens=sum(reply.prompt_tokens or 0 for reply in replies),
        cached_tokens=sum(cached) if cached else None,
        cached_by_tier=sum((Counter(reply.cached_by_tier) for reply in replies), Counter()),
    )


def _prompts(prompts: Prompts, mix: Mix, workload: Workload, numbers: Iterable[int]) -> Iterator[str]:
    """Yield the prompts with these numbers. Documents rotate, so all others come between two uses of one."""
    for number in numbers:
        if mix == "reuse":
            yield prompts.question(number % workload.documents, workload.document_tokens, str(number))
        else:
            yield prompts.text(f"{mix} {number}", workload.tokens(mix))


async def _warm_up(target: LoadTarget, mix: Mix, workload: Workload, log: Log) -> None:
    """Send untimed requests, whose failures still count. The long mix needs none after `preflight.try_longest`."""
    clients = max(workload.concurrency)
    total = {"short": clients, "long": 0, "reuse": workload.documents}[mix]
    prompts, step = _prompts(target.prompts, mix, workload, range(-total, 0)), max(clients, total // 4)
    for done in range(0, total, step):
        log(f"Warming up the {mix} mix on the {target.name}: {done} of {total}")
        replies = await _send(target, islice(prompts, step), clients, workload.output_tokens)
        if all(reply.error is not None for reply in replies):
            return


async def _send(target: LoadTarget, prompts: Iterable[str], clients: int, output_tokens: int) -> list[Reply]:
    replies = []

    async def ask(prompt: str) -> None:
        reply = await target.client.complete(prompt, output_tokens)
        target.side.count(reply.error)
        replies.append(reply)

    await closed_loop(prompts, clients, ask)
    return replies


def _brief(result: Round) -> str:
    text = f"TTFT {format_value(result.ttft_p50_s, 's')}, {result.output_tokens_per_s:.1f} tokens/s"
    if result.cached_tokens is not None and result.prompt_tokens:
        text += f", {result.cached_tokens / result.prompt_tokens:.0%} cached"
    return text + (f", {result.failed} of {result.requests} FAILED" if result.failed else "")
