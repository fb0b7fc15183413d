"""A synchronous scheduler, as serving engines have. It polls its transfers, and computes meanwhile.

It needs the `transformers` extra. After `make setup`: .venv/bin/python examples/serve_blocking.py
"""

import tempfile
import time
from collections import deque

from paged_model import ANSWER_TOKENS, QUESTIONS, PagedModel

import kvtier


def finished(future):
    """Let the other turns run until a transfer has ended."""
    while not future.done():
        yield "waiting"
    return future.result()


def turn(model, request, conversation, table):
    """One answer. Each `yield` ends this turn's part of a scheduler step."""
    tokens, prompt_tokens = conversation.tokens, len(conversation.tokens)
    kv = kvtier.Paged(model.pool, table)
    # The last token has to be computed, for its logits.
    hit = yield from finished(request.submit_get(kv, stop=prompt_tokens - 1))
    began = time.perf_counter()
    token = model.step(tokens, hit.tokens, table)
    request.report_prefill(prompt_tokens - hit.tokens, time.perf_counter() - began)
    while True:
        tokens.append(token)
        request.extend([token])
        if len(tokens) == prompt_tokens + ANSWER_TOKENS:
            break
        yield "computed"
        yield from finished(request.ready)  # pending only if the request has just become long
        token = model.step(tokens, len(tokens) - 1, table)
    # The last token sampled has no KV yet. The pages are not free until the put has ended.
    yield from finished(request.submit_put(kv, start=hit.tokens, stop=len(tokens) - 1))
    model.report(conversation, prompt_tokens, hit)


def serve(model, cache):
    waiting, running = deque(), {}

    def arrive(conversation, number):
        model.ask(conversation, QUESTIONS[number])
        # Made on arrival, so that its prefix is prefetched while it waits.
        waiting.append((cache.request(conversation.tokens, kind="chat"), conversation, number))

    for conversation in model.conversations():
        arrive(conversation, 0)
    while waiting or running:
        # A long request that has no slot yet is passed over.
        for entry in [entry for entry in waiting if entry[0].ready][: len(model.free_tables)]:
            waiting.remove(entry)
            table = model.free_tables.pop()
            running[turn(model, *entry[:2], table)] = (*entry, table)
        steps = {work: next(work, "ended") for work in running}
        for work in [work for work, step in steps.items() if step == "ended"]:
            request, conversation, number, table = running.pop(work)
            model.free_tables.append(table)
            request.close(done=number + 1 == len(QUESTIONS))
            if number + 1 < len(QUESTIONS):
                arrive(conversation, number + 1)
        if "computed" not in steps.values():
            time.sleep(0.001)  # spinning would keep the GIL from the cache's thread


def main():
    model = PagedModel()
    with tempfile.TemporaryDirectory() as store, kvtier.BlockingKVCache(model.spec, model.settings(store)) as cache:
        serve(model, cache)
        print("Evicted from HBM:", cache.stats()["tiers"]["hbm"]["evictions"])


if __name__ == "__main__":
    main()
