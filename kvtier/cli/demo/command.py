"""`kvtier demo`: pushes one document's KV down through the tiers, and answers a question from each of them.

Every answer is compared, logit for logit, with one from KV that never left the model's memory.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from kvtier.api.blocking import BlockingKVCache
from kvtier.cli.demo.document import QUESTIONS
from kvtier.cli.demo.model import DemoAnswer, DemoModel
from kvtier.errors import KVTierError
from kvtier.integrations.transformers import PrefixCache
from kvtier.integrations.transformers.probe import inspect_model
from kvtier.machine import filesystem_type
from kvtier.memory.buffers import round_up
from kvtier.settings import Settings
from kvtier.settings.units import MIB, format_size

_CHUNK_TOKENS = 256
_NEW_PROCESS = "ssd, new process"

Log = Callable[[str], None]
_Reply = tuple[DemoAnswer, dict[str, int]]


def run(name: str, document_tokens: int, directory: Path | None, log: Log) -> dict[str, Any]:
    reader = DemoModel(name, document_tokens)
    chunks = reader.prompt(QUESTIONS[0]).shape[1] // _CHUNK_TOKENS
    if not chunks:
        raise KVTierError(f"The context of {name} is too short for a chunk of {_CHUNK_TOKENS} tokens.")
    layout = inspect_model(reader.model)
    if not layout.is_plain:
        raise KVTierError(
            f"The demo cuts a cache back to the document, and {name} keeps more than keys and values for each token. "
            "Choose a model with plain attention, or use PrefixCache itself."
        )
    kv_bytes = chunks * round_up(layout.spec(name, "").bytes_per_token * _CHUNK_TOKENS)
    reader.warm_up()
    log(f"The document has {reader.document_tokens} tokens, and {format_size(kv_bytes)} of KV.")
    with tempfile.TemporaryDirectory(prefix="kvtier-demo-", dir=directory or _directory_on_disk()) as store:
        # HBM holds the document once and host RAM twice, so that other traffic can push it out of each in turn.
        settings = Settings(
            chunk_tokens=_CHUNK_TOKENS,
            hbm={"capacity": kv_bytes, "device": reader.device},
            host={"capacity": 2 * kv_bytes},
            ssd={"path": store, "capacity": max(8 * kv_bytes, 16 * MIB)},
        )
        replies: dict[str, _Reply] = {}
        with PrefixCache(reader.model, settings) as prefixes:
            log("Answering by recompute ...")
            first, computed = reader.answer_and_cache(prefixes.generate, reader.prompt(QUESTIONS[0]))
            for documents, tier in enumerate(("hbm", "host", "ssd")):
                log(f"Answering from {tier} ...")
                _evict_document(prefixes.cache, documents * chunks * _CHUNK_TOKENS, f"other traffic {documents}")
                replies[tier] = _ask(reader, prefixes, QUESTIONS[len(replies) + 1])
            ssd = prefixes.cache.stats()["tiers"]["ssd"]
        log("Answering from ssd in a new process ...")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            replies[_NEW_PROCESS] = child.submit(_ask_in_new_process, name, document_tokens, settings).result()
    log("Comparing each with an in-memory hit ...")
    runs = [_row("recompute", QUESTIONS[0], first, {}, None)]
    for question, (source, (answer, by_tier)) in zip(QUESTIONS[1:], replies.items(), strict=True):
        if set(by_tier) != {source.partition(",")[0]}:
            raise KVTierError(f"The prefix should have come from {source}, but the hit was {by_tier}.")
        reference = reader.answer_from_memory(reader.prompt(question), computed, sum(by_tier.values()))
        runs.append(_row(source, question, answer, by_tier, answer.digest == reference.digest))
    return {
        "model": name,
        "device": torch.cuda.get_device_name() if reader.device == "cuda" else "cpu",
        "document_tokens": reader.document_tokens,
        "io": ssd["io"],
        "direct": ssd["direct"],
        "identical": all(row["identical"] for row in runs[1:]),
        "ttft_ms": {row["source"]: row["ttft_ms"] for row in runs if row["source"] != _NEW_PROCESS},
        "runs": runs,
    }


def describe(result: dict[str, Any]) -> str:
    lines = [""]
    for row in result["runs"]:
        lines += [f"Q: {row['question']}", f"A: {row['answer']}"]
    lines += ["", f"{'Prefix from':18}{'Tokens':>7}{'Load':>11}{'First token':>14}{'Speed-up':>10}  Identical"]
    for row in result["runs"]:
        speed_up = result["ttft_ms"]["recompute"] / row["ttft_ms"]
        verdict = {None: "-", True: "yes", False: "NO"}[row["identical"]]
        times = f"{row['load_ms']:>8.0f} ms{row['ttft_ms']:>11.0f} ms{speed_up:>9.1f}x"
        lines.append(f"{row['source']:18}{row['tokens']:>7}{times}  {verdict}")
    lines += [
        "",
        f"I/O mode: {result['io']}, {'O_DIRECT' if result['direct'] else 'buffered'}.",
        f"Logits and tokens are {'' if result['identical'] else 'NOT '}identical to an in-memory hit.",
    ]
    if result["device"] == "cpu":
        lines.append("CPU only: the HBM tier ran in ordinary RAM, and slow CPU prefill flatters any cache.")
    elif result["ttft_ms"]["host"] > result["ttft_ms"]["recompute"] / 2:
        lines.append("This GPU computes so short a prompt in about one step. Try a larger --model, or more --tokens.")
    return "\n".join(lines)


def _ask(reader: DemoModel, prefixes: PrefixCache, question: str) -> _Reply:
    answer = reader.answer(prefixes.generate, reader.prompt(question))
    assert prefixes.last_hit is not None
    return answer, prefixes.last_hit.by_tier


def _ask_in_new_process(name: str, document_tokens: int, settings: Settings) -> _Reply:
    reader = DemoModel(name, document_tokens)
    reader.warm_up()
    with PrefixCache(reader.model, settings) as prefixes:
        return _ask(reader, prefixes, QUESTIONS[-1])


def _evict_document(cache: BlockingKVCache, tokens: int, tenant: str) -> None:
    """Put `tokens` of zeros for another tenant, to push the document out of the faster tiers."""
    cache.flush()
    zeros = torch.zeros((), dtype=getattr(torch, str(cache.spec.dtype))).expand(cache.spec.shape(tokens))
    cache.put(torch.zeros(tokens, dtype=torch.int64), zeros, tenant=tenant)
    cache.flush()


def _row(source: str, question: str, answer: DemoAnswer, by_tier: dict[str, int], same: bool | None) -> dict[str, Any]:
    return {
        "source": source,
        "question": question,
        "answer": answer.text,
        "tokens": sum(by_tier.values()),
        "load_ms": round(answer.load_ms, 1),
        "ttft_ms": round(answer.ttft_ms, 1),
        "identical": same,
    }


def _directory_on_disk() -> Path | None:
    """Return /var/tmp if the usual temporary directory is in RAM, where it would not exercise the SSD path."""
    in_ram = filesystem_type(Path(tempfile.gettempdir())) == "tmpfs"
    return Path("/var/tmp") if in_ram and os.access("/var/tmp", os.W_OK) else None
