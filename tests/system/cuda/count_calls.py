"""The CUDA calls of a get and a put of 1 GiB, and their speed on a simulated bus. No GPU runs, and no bytes move.

The speed shows only whether the host keeps the bus busy. Kernels take no time.
"""

import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial

import torch

import kvtier
from benchmarks.harness import SHORT_SWITCH_INTERVAL_S, busy_thread
from tests.system.cuda import stand_in

BUS_BYTES_PER_S = 50e9
SPEC = kvtier.KVSpec(model="Llama-3-8B", layers=32, kv_heads=8, head_dim=128, dtype="bfloat16")
TOKENS = list(range(8192))
ROUNDS = 15


def forms():
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    yield "pages of 16", kvtier.Paged([empty(2, 1024, 16, 8, 128) for _ in range(32)], torch.randperm(1024)[:512])
    slots = [[empty(16384, 8, 128) for _ in range(2)] for _ in range(32)]
    table = torch.randperm(16384)[:8192]
    yield "token slots", kvtier.Paged(slots, table, axes="layer kv token head dim", page_tokens=1)


def calls_on(cache):
    """Yield each row's name, what it runs first, and what it measures."""

    def empty():
        cache.purge(everything=True)

    def load(pool, table):
        (request := pool.request([*TOKENS, 0])).load(table)
        while not (loaded := pool.poll(timeout=10).loaded):
            pass
        request.release()
        return loaded[0][1]

    for name, kv in forms():
        yield f"put, {name}", empty, partial(cache.put, TOKENS, kv)
        yield f"get, {name}", lambda: None, partial(cache.get, TOKENS, kv)
        if kv.page_tokens is None:
            yield f"attached pool's load, {name}", lambda: None, partial(load, cache.attach(kv.pool), kv.block_table)


def share_of_bus(prepare, call, beside):
    taken_s = []
    for _ in range(ROUNDS):
        prepare()
        with beside():
            began_s = time.perf_counter()
            assert call().tokens == len(TOKENS)
            taken_s.append(time.perf_counter() - began_s)
    return len(TOKENS) * SPEC.bytes_per_token / BUS_BYTES_PER_S / statistics.median(taken_s)


def main():
    stand_in.simulate_bus(BUS_BYTES_PER_S)
    beside = [nullcontext, *(partial(busy_thread, own) for own in (sys.getswitchinterval(), SHORT_SWITCH_INTERVAL_S))]
    print("| Call | Kernels | Copies | Pageable | Table bytes | Bus used ", end="")
    print("| Beside a busy thread | The same, switch interval 0.1 ms |")
    print("|---" * 8 + "|")
    with kvtier.BlockingKVCache(SPEC, kvtier.Settings(host={"capacity": "1GiB"})) as cache:
        for name, prepare, call in calls_on(cache):
            shares = [share_of_bus(prepare, call, own) for own in beside]
            prepare()
            with stand_in.logged() as calls:
                call()
            kernels, copies = sum(own.name == "kernel" for own in calls), [own for own in calls if own.name == "copy"]
            table_bytes = sum(own.size_bytes for own in copies) - len(TOKENS) * SPEC.bytes_per_token
            counts = kernels, len(copies), sum("pageable" in own.detail for own in copies), table_bytes
            print(f"| {name} | {' | '.join([*map('{:,}'.format, counts), *map('{:.2f}'.format, shares)])} |")


if __name__ == "__main__":
    main()
