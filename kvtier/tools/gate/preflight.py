"""Checks each server before anything is measured, so that a run that cannot work fails in its first minute."""

from typing import Any

from kvtier.errors import KVTierError
from kvtier.tools.gate.client import OpenAIClient, Reply
from kvtier.tools.gate.config import Mix, Workload
from kvtier.tools.gate.prompts import Prompts
from kvtier.tools.gate.results import GateRun, Side, TokenSizing

_PROBE_WORDS = 192
_SIZE_OPTIONS: dict[Mix, str] = {"short": "--short-tokens", "long": "--long-tokens", "reuse": "--document-tokens"}
_TOKENIZER_SLACK = 0.05
_MIN_SHARE_KEPT = 0.8


async def probe(client: OpenAIClient, model: str | None, run: GateRun) -> Side:
    """Set the client up for this server, and find out how the server counts tokens."""
    card = _choose_model(client, await client.models(), model)
    client.model = card["id"]
    mix, tokens = _longest(run.workload)
    if isinstance(limit := card.get("max_model_len"), int) and tokens + run.workload.output_tokens >= limit:
        raise KVTierError(
            f"{_SIZE_OPTIONS[mix]} {tokens} and --output-tokens {run.workload.output_tokens} do not fit the context of "
            f"{limit} tokens at {client.url}. Lower them."
        )
    client.extras = {"ignore_eos": True}
    client.is_vllm = card.get("owned_by") == "vllm"
    if card.get("owned_by") == "sglang":
        client.extras["return_cached_tokens_details"] = True
    prompts = Prompts(0, TokenSizing())
    small = await client.complete(prompts.of_words("small", 1), 1)
    if small.status in (400, 422):
        client.extras = {}
        small = await client.complete(prompts.of_words("small", 1), 1)
        run.note(f"{client.url} does not take ignore_eos, so its answers vary in length, and its throughput with them.")
    _require(client, small, "a first request")
    count = min(_PROBE_WORDS, tokens // 2)
    large = await client.complete(prompts.of_words("large", 1 + count), 1)
    _require(client, large, f"a prompt of {count} words")
    if client.is_vllm and large.cached_tokens is None:
        run.note(f"{client.url} reports no cached tokens. Start vLLM with --enable-prompt-tokens-details.")
    sizing = None
    if small.prompt_tokens and (large.prompt_tokens or 0) - small.prompt_tokens > count / 10:
        per_word = ((large.prompt_tokens or 0) - small.prompt_tokens) / count
        sizing = TokenSizing(tokens_per_word=per_word, fixed_tokens=small.prompt_tokens - per_word)
    else:
        run.note(f"{client.url} does not count tokens, so a word is taken for a token.")
    return Side(url=client.url, model=client.sanitize(client.model), sizing=sizing)


async def try_longest(client: OpenAIClient, prompts: Prompts, workload: Workload) -> None:
    """Send the workload's longest prompt, and raise if the server refuses or truncates it.

    Not every server states its context length, and its memory may allow less than the model does.
    """
    mix, tokens = _longest(workload)
    reply = await client.complete(prompts.text("longest", tokens), workload.output_tokens)
    _require(client, reply, f"a prompt of {tokens} tokens ({_SIZE_OPTIONS[mix]})")
    if reply.prompt_tokens and reply.prompt_tokens < tokens * _MIN_SHARE_KEPT:
        raise KVTierError(
            f"{client.url} cut a prompt of {tokens} tokens to {reply.prompt_tokens}. Lower {_SIZE_OPTIONS[mix]}."
        )


def check_comparable(baseline: Side, candidate: Side, run: GateRun) -> None:
    """Raise if the two servers run different models. Add a note to the run if the comparison is doubtful."""
    if baseline.model != candidate.model:
        if baseline.saved:
            raise KVTierError(f"The saved baseline's model is {baseline.model!r}, not {candidate.model!r}.")
        run.note(f"The baseline calls its model {baseline.model!r}, and the candidate {candidate.model!r}.")
    if baseline.sizing and candidate.sizing:
        old, new = baseline.sizing.tokens_per_word, candidate.sizing.tokens_per_word
        if abs(new / old - 1) > _TOKENIZER_SLACK:
            raise KVTierError(
                f"The baseline counts {old:.2f} tokens a word and the candidate {new:.2f}, so their models differ."
            )
    if baseline.url == candidate.url and not baseline.saved:
        run.note("The baseline and the candidate are one server, so any difference between them is noise.")


def _choose_model(client: OpenAIClient, cards: list[dict[str, Any]], model: str | None) -> dict[str, Any]:
    if model is not None:  # a gateway may serve names that it does not list
        return next((card for card in cards if card["id"] == model), {"id": model})
    bases = [card for card in cards if not card.get("parent")]  # a model with a parent is an adapter
    if len(bases) != 1:
        listed = client.sanitize(", ".join(card["id"] for card in cards)) or "no model"
        raise KVTierError(f"{client.url}/v1/models lists {listed}. Name one with --model.")
    return bases[0]


def _longest(workload: Workload) -> tuple[Mix, int]:
    mix = max(_SIZE_OPTIONS, key=workload.tokens)
    return mix, workload.tokens(mix)


def _require(client: OpenAIClient, reply: Reply, what: str) -> None:
    if reply.error is not None:
        raise KVTierError(f"{client.url}/v1/completions failed on {what}: {reply.error}")
