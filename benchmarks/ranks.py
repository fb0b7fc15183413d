"""Eight ranks, each a process, in step on one full store or pool: how much of what they load can all of them use?

A prefix is of use only as far as every rank has loaded it. `usable` counts those chunks, and `agree` is their share of
what a rank loads. `written` is what all ranks wrote to the store or the pool, as a multiple of one copy of the chunks
that missed.

`--whole` runs the same requests in one process that stores all shards in one block, which is the most to hope for.
"""

import argparse
import logging
import multiprocessing
import random
import tempfile
from collections import Counter
from typing import NamedTuple

import torch

import kvtier

RANKS, CHUNK_TOKENS, MIB = 8, 16, 1 << 20


class Case(NamedTuple):
    workload: str = "chats"
    capacity_mib: int = 128
    shard_kib: int = 64
    requests: int = 240
    model: str = "tp"
    host_mib: int = 2
    drives: int = 1
    eviction: str = "arc"
    restart_every: int = 10**9
    budget: dict | None = None
    is_pool: bool = False
    """Whether the capacity is that of a host pool, with no store."""


CASES = {
    "chats": Case(),
    "chats, lru, no RAM": Case(eviction="lru", host_mib=0),
    "chats, 512 MiB": Case(capacity_mib=512, shard_kib=256),
    "documents": Case("documents", 96, 32),
    "documents, learned": Case("documents", 96, 32, eviction="learned"),
    "documents, 2 drives": Case("documents", 192, 64, drives=2),
    "chats, restarts": Case(restart_every=60),
    "chats, tp 4 x pp 2": Case(model="pp"),
    "chats, hybrid": Case(model="hybrid", shard_kib=32, capacity_mib=96),
    "documents, budget": Case("documents", 512, 32, budget={"write_budget_per_day": "64GiB", "write_burst": "32MiB"}),
    "chats, MLA": Case(model="mla", shard_kib=256, capacity_mib=64, host_mib=16),
    "chats, pool": Case(is_pool=True),
    "chats, small pool": Case(capacity_mib=32, is_pool=True),
    "documents, pool, learned": Case("documents", 48, 32, eviction="learned", is_pool=True),
    "chats, pool, hybrid": Case(model="hybrid", shard_kib=32, capacity_mib=48, is_pool=True),
    "chats, pool, MLA": Case(model="mla", shard_kib=256, capacity_mib=64, is_pool=True),
}


def prompts(case):
    """Yield a number for each request's text, and its length in chunks."""
    draw, turns = random.Random(0), Counter()
    for step in range(case.requests):
        if case.workload == "documents":
            document = int(200 ** draw.random())
            yield document, 4 + document * 7 % 13
        else:
            turns[chat := step // 4 + draw.randrange(30)] += 1
            yield chat, 4 + 3 * turns[chat]


def spec_of(case, rank, ranks):
    layers = case.shard_kib // 16 * (1 if case.model == "mla" else RANKS // ranks)
    place = {"tp_rank": rank, "tp_size": ranks}
    if case.model == "mla":
        return kvtier.KVSpec(model="m", layers=layers, latent_dim=256, dtype="float32", **place)
    if case.model == "hybrid":
        rows, state = ("rows", layers, (2, 1, 128), "float32"), ("state", layers, (2, 16, 128), "float32")
        return kvtier.KVSpec(model="m", parts=[kvtier.Part(*rows), kvtier.Part(*state, state=True)], **place)
    if case.model == "pp" and ranks > 1:
        place = {"tp_rank": rank % 4, "tp_size": 4, "pp_rank": rank // 4, "pp_size": 2}
        layers += 1 if rank // 4 else -1
    return kvtier.KVSpec(model="m", layers=layers, kv_heads=1, head_dim=128, dtype="float32", **place)


def serve(case, rank, ranks, folder, barrier, results):
    logging.getLogger("kvtier").setLevel(logging.ERROR)
    spec, paths = spec_of(case, rank, ranks), [f"{folder}/{drive}" for drive in range(case.drives)]
    tiers = {
        "host": {"capacity": case.host_mib * MIB * RANKS // ranks} if case.host_mib else None,
        "ssd": {"path": paths, "capacity": case.capacity_mib * MIB, **(case.budget or {})},
    }
    settings = kvtier.Settings(
        chunk_tokens=CHUNK_TOKENS,
        eviction=case.eviction,
        **({"host": {"path": folder, "capacity": case.capacity_mib * MIB}} if case.is_pool else tiers),
        worker={"rank": rank, "count": ranks},
        transfer={"timeout": 60},
    )
    hits, flash_bytes, requests = [], 0, list(prompts(case))
    for first in range(0, len(requests), case.restart_every):
        with kvtier.BlockingKVCache(spec, settings) as cache:
            for text, chunks in requests[first : first + case.restart_every]:
                tokens, value = [text] * CHUNK_TOKENS * chunks, text + (case.model != "mla") * rank / RANKS
                kv = {part.name: torch.full(spec.shape(len(tokens), part.name), value) for part in spec.parts}
                barrier.wait(120)
                hit = cache.get(tokens)
                assert not hit.tokens or ((hit.kv["rows"] if kv else hit.kv) == value).all(), "wrong bytes"
                hits.append(hit.tokens // CHUNK_TOKENS)
                barrier.wait(120)  # as the ranks of a model do, when they compute the rest
                cache.put(tokens, kv or torch.full(spec.shape(len(tokens)), value))
            cache.flush()
            *_, last = cache.stats()["tiers"].values()
            flash_bytes += last.get("flash_bytes", last["written_bytes"])
        barrier.wait(120)
    results.put((hits, flash_bytes))


def measure(case, ranks, parent):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if case.is_pool else parent) as folder:
        barrier, results = context.Barrier(ranks), context.Queue()
        workers = [context.Process(target=serve, args=(case, n, ranks, folder, barrier, results)) for n in range(ranks)]
        for worker in workers:
            worker.start()
        hits, flash_bytes = zip(*(results.get(timeout=900) for _ in workers), strict=True)
        for worker in workers:
            worker.join()
    usable, loaded = sum(map(min, zip(*hits, strict=True))), sum(map(sum, hits)) / ranks
    missed = sum(chunks for _, chunks in prompts(case)) - usable
    chunk_bytes = case.shard_kib * 1024 * (1 if case.model == "mla" else RANKS)
    return usable, usable / max(loaded, 1), sum(flash_bytes) / (missed * chunk_bytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all by default: {'; '.join(CASES)}")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--dir", default=".", help="where to make the stores")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    torch.set_num_threads(1)
    print(f"{'case':<24}{'usable':>8}{'agree':>8}{'written':>8}")
    for name in options.cases or CASES:
        usable, agree, flash = measure(CASES[name], 1 if options.whole else RANKS, options.dir)
        print(f"{name:<24}{usable:>8}{agree:>8.1%}{flash:>8.2f}", flush=True)


if __name__ == "__main__":
    main()
