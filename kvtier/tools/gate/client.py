"""A streaming client for one OpenAI-compatible server.

A completion that fails returns a `Reply` with an error, and never raises. What is read from the server is bounded, and
its text is sanitized before it is shown.
"""

import asyncio
import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from kvtier.errors import KVTierError
from kvtier.tools.gate.results import Answer, Token

TOP_LOGPROBS = 5
_TIERS = ("device", "host", "storage")
_VLLM_SOURCES = {b"device": "device", b"host": "host", b"disk": "storage"}
_VLLM_CACHED = re.compile(rb'vllm:prompt_tokens_cached_by_source_total\{.*\bsource="(\w+)".*\} (\S+)')
_MAX_METRICS_BYTES = 64 << 20
_MAX_BODY_BYTES = 1 << 20
_MAX_EVENT_BYTES_PER_TOKEN = 1 << 14
_MAX_ERROR_CHARS = 300
_MIN_LOGPROB = -1e4
_LISTING_TIMEOUT_S = 30.0
# Servers close idle connections after as little as 5 s, and a request sent just then would count as failed.
_KEEPALIVE_S = 2.0


@dataclass(slots=True)
class Reply:
    """The outcome of one completion request. `error` is None if it succeeded."""

    error: str | None = None
    status: int = 0
    ttft_s: float = 0.0
    answer: Answer = field(default_factory=Answer)
    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None
    cached_by_tier: dict[str, int] = field(default_factory=dict)


class _RequestFailed(Exception):
    """The server returned an error, or an unusable response."""


_FAILURES = (_RequestFailed, TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError, OverflowError)


def now_s() -> float:
    return asyncio.get_running_loop().time()


def base_url(url: str) -> str:
    """Validate a server's URL, and strip the /v1 or /v1/completions that users may have included."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if any(mark in url for mark in "@?#"):  # these parts may hold secrets, so the error does not echo the URL
        raise KVTierError("A server's URL may have no user, password or query. Pass a key with --api-key-env.")
    if not valid or not url.isprintable():
        raise KVTierError(f"{url!r} is not a server's URL, such as http://127.0.0.1:30000.")
    return url.rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")


class OpenAIClient:
    """A connection pool to one server, for one model."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self.url, self.model = base_url(url), ""
        self.extras: dict[str, object] = {}
        """Request fields beyond OpenAI's that this server accepts."""
        self.is_vllm = False
        self._cached_totals: Counter[str] | None = None
        self._api_key, self._timeout_s = api_key, timeout_s
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_MAX_BODY_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def models(self) -> list[dict[str, Any]]:
        """Return the models that the server lists, or none if it has no such endpoint."""
        url, timeout_s = f"{self.url}/v1/models", min(self._timeout_s, _LISTING_TIMEOUT_S)
        try:
            timeout = aiohttp.ClientTimeout(total=timeout_s)
            async with self._session.get(url, allow_redirects=False, timeout=timeout) as response:
                if response.status in (404, 405):
                    return []
                await _check_status(response)
                return [card for card in json.loads(await _body(response))["data"] if isinstance(card["id"], str)]
        except _FAILURES as error:
            raise KVTierError(f"Cannot use {url}: {self._explain(error, timeout_s)}") from None
        except _MALFORMED:
            raise KVTierError(f"{url} does not list models as an OpenAI-compatible server does.") from None

    async def complete(self, prompt: str, output_tokens: int, *, logprobs: bool = False) -> Reply:
        request = {"model": self.model, "prompt": prompt, "max_tokens": output_tokens, "temperature": 0}
        request |= {"stream": True, "stream_options": {"include_usage": True}, **self.extras}
        if logprobs:
            request["logprobs"] = TOP_LOGPROBS
        stream, status = _EventStream(output_tokens), 0
        try:
            async with self._session.post(f"{self.url}/v1/completions", json=request, allow_redirects=False) as got:
                status = got.status
                await _check_status(got)
                if got.content_type != "text/event-stream":
                    raise _RequestFailed(f"the answer is {got.content_type}, not a stream of events")
                async for line in got.content:
                    stream.take(line)
            return stream.finish()
        except _FAILURES as error:
            return Reply(self._explain(error, self._timeout_s), status)
        except _MALFORMED:
            return Reply("the stream has an event that is not an OpenAI completion", status)

    async def take_cached_by_tier(self) -> Counter[str]:
        """Return the tokens that each of vLLM's tiers has served since the last call, to any client.

        Only its /metrics tell the tiers apart. The first call returns nothing, as does one that cannot read them.
        """
        if not self.is_vllm:
            return Counter()
        totals, room_bytes = Counter[str](), _MAX_METRICS_BYTES
        try:
            timeout = aiohttp.ClientTimeout(total=min(self._timeout_s, _LISTING_TIMEOUT_S))
            async with self._session.get(f"{self.url}/metrics", allow_redirects=False, timeout=timeout) as response:
                await _check_status(response)
                async for line in response.content:
                    if (room_bytes := room_bytes - len(line)) < 0:
                        raise _RequestFailed("the metrics do not end")
                    if (found := _VLLM_CACHED.match(line)) and found[1] in _VLLM_SOURCES:
                        totals[_VLLM_SOURCES[found[1]]] += int(float(found[2]))
        except (*_FAILURES, *_MALFORMED):
            self._cached_totals = None
            return Counter()
        before, self._cached_totals = self._cached_totals, totals
        return Counter() if before is None else totals - before

    def sanitize(self, text: str) -> str:
        """Make a server's text safe to print. It may echo the API key, or contain terminal escapes."""
        if self._api_key:
            text = text.replace(self._api_key, "[key]")
        return "".join(char if char.isprintable() else " " for char in text[:_MAX_ERROR_CHARS]).strip()

    def _explain(self, error: Exception, timeout_s: float) -> str:
        if isinstance(error, TimeoutError):
            return f"no complete answer within {timeout_s:g} s (--timeout)"
        return self.sanitize(str(error) or type(error).__name__)


class _EventStream:
    """Assembles server-sent events into a `Reply`. TTFT is counted from this object's creation."""

    def __init__(self, output_tokens: int) -> None:
        self._reply, self._began_s = Reply(status=200), now_s()
        self._room_bytes = _MAX_BODY_BYTES + output_tokens * _MAX_EVENT_BYTES_PER_TOKEN
        self._pieces, self._ended = 0, False

    def take(self, line: bytes) -> None:
        self._room_bytes -= len(line)
        if self._room_bytes < 0:
            raise _RequestFailed("the stream goes on far beyond max_tokens")
        if not line.startswith(b"data:"):
            return
        if (data := line[5:].strip()) == b"[DONE]":
            self._ended = True
            return
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            raise _RequestFailed(f"error in the stream: {_message(event)}")
        for choice in event.get("choices") or []:
            self._take_choice(choice)
        self._take_counts(event.get("usage") or {}, (event.get("sglext") or {}).get("cached_tokens_details") or {})

    def finish(self) -> Reply:
        if not self._ended or not self._pieces:
            raise _RequestFailed("the stream ended before the answer did")
        self._reply.output_tokens = self._reply.output_tokens or self._pieces
        return self._reply

    def _take_choice(self, choice: dict[str, Any]) -> None:
        answer, text, reason = self._reply.answer, choice["text"] or "", choice.get("finish_reason")
        if reason in ("abort", "error"):
            raise _RequestFailed("the server aborted the request")
        # TTFT is the time of the first text, since some servers send an empty event before the prefill.
        # If no text ever comes, it is the time of the first event.
        if not self._pieces or (text and not answer.text):
            self._reply.ttft_s = now_s() - self._began_s
        self._pieces, self._ended = self._pieces + 1, self._ended or bool(reason)
        answer.text += _encodable(text)
        logprobs = choice.get("logprobs") or {}
        tops = logprobs.get("top_logprobs") or []
        for at, token in enumerate(logprobs.get("tokens") or []):
            top = {_encodable(other): _finite(value) for other, value in ((tops and tops[at]) or {}).items()}
            logprob = _finite(logprobs["token_logprobs"][at])
            answer.tokens.append(Token(text=_encodable(token), logprob=logprob, top=top))

    def _take_counts(self, usage: dict[str, Any], by_tier: dict[str, Any]) -> None:
        reply = self._reply
        if by_tier:
            reply.cached_by_tier = {tier: int(by_tier[tier]) for tier in _TIERS if by_tier.get(tier)}
            reply.cached_tokens = sum(reply.cached_by_tier.values())
        if usage.get("prompt_tokens"):
            reply.prompt_tokens = int(usage["prompt_tokens"])
            reply.output_tokens = max(int(usage.get("completion_tokens") or 0), 0)
        if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            reply.cached_tokens = int(cached)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    text = (await _body(response)).decode(errors="replace")
    try:
        text = _message(json.loads(text))
    except _MALFORMED:
        text = " ".join(text.split())
    advice = " (is --api-key-env right?)" if response.status in (401, 403) else ""
    raise _RequestFailed(f"HTTP {response.status}{advice}: {text or response.reason}")


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_BODY_BYTES and (piece := await response.content.readany()):
        body += piece
    return body


def _message(body: dict[str, Any]) -> str:
    error = body.get("error") or body
    return str(error.get("message") or error.get("detail") or error) if isinstance(error, dict) else str(error)


def _encodable(text: str) -> str:
    """Escape lone surrogates, which JSON can carry but a UTF-8 file cannot."""
    return text.encode(errors="backslashreplace").decode()


def _finite(logprob: float | None) -> float:
    """Replace a null or NaN logprob with a very low one.

    Corrupt KV gives NaN, which would otherwise compare as close to any value.
    """
    return max(logprob, _MIN_LOGPROB) if logprob is not None and math.isfinite(logprob) else _MIN_LOGPROB
