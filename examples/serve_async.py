"""A concurrent serving loop on asyncio: one task for each conversation, and more of them than HBM holds.

It needs the `transformers` extra. After `make setup`: .venv/bin/python examples/serve_async.py
"""

import asyncio
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import uvloop
from paged_model import ANSWER_TOKENS, QUESTIONS, PagedModel

import kvtier


class Server:
    def __init__(self, model, cache):
        self.model, self.cache = model, cache
        self.room = asyncio.Semaphore(len(model.free_tables))
        self.compute = ThreadPoolExecutor(1)  # the model runs off the loop, which keeps moving blocks meanwhile

    async def converse(self, conversation):
        for question in QUESTIONS:
            self.model.ask(conversation, question)
            await self.answer(conversation)
        self.cache.done(conversation.tokens)  # its blocks now leave before any other's

    async def answer(self, conversation):
        # Made on arrival, so that its prefix is prefetched while it waits.
        request = self.cache.request(conversation.tokens, kind="chat")
        try:
            await request.ready  # with long_context.slots set, a long request takes no pages until it has one
            async with self.room:
                table = self.model.free_tables.pop()
                try:
                    await self.run(request, conversation, table)
                finally:
                    self.model.free_tables.append(table)
        finally:
            request.close()

    async def run(self, request, conversation, table):
        tokens, prompt_tokens = conversation.tokens, len(conversation.tokens)
        kv = kvtier.Paged(self.model.pool, table)
        hit = await request.get(kv, stop=prompt_tokens - 1)  # the last token has to be computed, for its logits
        token, seconds = await self.step(tokens, hit.tokens, table)
        request.report_prefill(prompt_tokens - hit.tokens, seconds)
        while True:
            tokens.append(token)
            await request.extend([token])  # waits only if the request has just become long
            if len(tokens) == prompt_tokens + ANSWER_TOKENS:
                break
            token, _ = await self.step(tokens, len(tokens) - 1, table)
        await request.put(kv, start=hit.tokens, stop=len(tokens) - 1)  # the last token sampled has no KV yet
        self.model.report(conversation, prompt_tokens, hit)

    async def step(self, tokens, start, table):
        def timed():
            began = time.perf_counter()
            return self.model.step(tokens, start, table), time.perf_counter() - began

        return await asyncio.get_running_loop().run_in_executor(self.compute, timed)


async def main():
    model = PagedModel()
    with tempfile.TemporaryDirectory() as store:
        async with kvtier.KVCache(model.spec, model.settings(store)) as cache:
            server = Server(model, cache)
            await asyncio.gather(*map(server.converse, model.conversations()))
            print("Evicted from HBM:", cache.stats()["tiers"]["hbm"]["evictions"])


if __name__ == "__main__":
    uvloop.run(main())
