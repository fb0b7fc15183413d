"""An OpenAI-compatible server on loopback, with a prefix cache and a script. A word is `tokens_per_word` tokens."""

import asyncio
import json
import random
import zlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Asked:
    """A request as the script sees it. The script may change how it is answered."""

    number: int
    prompt: str
    tokens: int
    cached: int
    wait_s: float
    status: int = 200
    message: str = "scripted failure"
    events: list[str] | None = None
    """Sent in place of the answer."""
    wrong: bool = False
    logprob_shift: float = 0.0

    @property
    def is_reuse(self):
        return "Once more" in self.prompt


@dataclass
class Server:
    holds: int = 0
    """How many prompts its cache holds."""
    script: Callable[[Asked], None] = lambda asked: None
    models: tuple[str, ...] = ("tiny",)
    tokens_per_word: int = 1
    context: int = 100_000
    states_context: bool = True
    counts: bool = True
    tier: str = "storage"
    engine: str = "sglang"
    metrics: str | None = None
    """Sent in place of vLLM's counts of cached tokens."""
    logprobs: bool = True
    strict: bool = False
    key: str | None = None
    noise: float = 0.003
    seed: int = 0
    seen: list[Asked] = field(default_factory=list)

    async def start(self):
        self._cache, self._chance = OrderedDict(), random.Random(self.seed)
        app = web.Application()
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)])
        app.add_routes([web.get("/metrics", self._metrics)])
        self.runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def _models(self, request):
        if self.key and (given := request.headers.get("Authorization")) != f"Bearer {self.key}":
            return web.json_response({"error": {"message": f"{given} is not the key"}}, status=401)
        most = self.context if self.states_context else None
        cards = [{"id": name, "owned_by": self.engine, "max_model_len": most} for name in self.models]
        return web.json_response({"data": cards})

    async def _metrics(self, request):
        """Before the gate came, two engines had served tokens from every tier."""
        counts = {"device": 7, "host": 7, "disk": 7}
        counts[self.tier.replace("storage", "disk")] += sum(asked.cached for asked in self.seen) / 2
        lines = (
            f'vllm:prompt_tokens_cached_by_source_total{{engine="{engine}",source="{source}"}} {count:e}\n'
            for engine in "01"
            for source, count in counts.items()
        )
        return web.Response(text=self.metrics or "".join(lines))

    async def _complete(self, request):
        body = await request.json()
        if self.strict and "ignore_eos" in body:
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        asked = self._look_up(body["prompt"])
        if asked.tokens > self.context:
            asked.status, asked.message = 400, "The input is longer than the model's context length"
        self.seen.append(asked)
        self.script(asked)
        if asked.status != 200:
            await asyncio.sleep(0.001)
            return web.json_response({"object": "error", "message": asked.message}, status=asked.status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(asked.wait_s)
        first, *rest = [f"data: {event}\n\n".encode() for event in asked.events or self._events(asked, body)]
        await response.write(first)
        await asyncio.sleep(0.002)
        await response.write_eof(b"".join(rest))
        return response

    def _look_up(self, prompt):
        words = prompt.split()
        known = self._cache.pop(words[0], [])
        shared = next((at for at, (a, b) in enumerate(zip(known, words, strict=False)) if a != b), len(known))
        self._cache[words[0]] = words
        while len(self._cache) > self.holds:
            self._cache.popitem(last=False)
        tokens, cached = len(words) * self.tokens_per_word + 3, shared * self.tokens_per_word
        wait_s = (0.01 + (tokens - cached) * 0.0005) * self._chance.lognormvariate(0, self.noise)
        return Asked(len(self.seen), prompt, tokens, cached, wait_s)

    def _events(self, asked, body):
        for at in range(body["max_tokens"]):
            text = " <b>wrong</b>" if asked.wrong else f" t{zlib.crc32(f'{at}{asked.prompt}'.encode()) % 1000}"
            choice = {"index": 0, "text": text, "finish_reason": "length" if at == body["max_tokens"] - 1 else None}
            if self.logprobs and body.get("logprobs"):
                value = -0.1 - asked.logprob_shift
                choice["logprobs"] = {
                    "tokens": [text],
                    "token_logprobs": [value],
                    "top_logprobs": [{text: value, "x": -9}],
                }
            yield json.dumps({"choices": [choice], "usage": None})
        if self.counts:
            if body.get("return_cached_tokens_details") and asked.cached:
                details = {"device": 0, "host": 0, "storage": 0, "storage_backend": "kvtier", self.tier: asked.cached}
                yield json.dumps({"choices": [], "sglext": {"cached_tokens_details": details}})
            usage = {"prompt_tokens": asked.tokens, "completion_tokens": body["max_tokens"]}
            yield json.dumps(
                {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": asked.cached}}}
            )
        yield "[DONE]"
