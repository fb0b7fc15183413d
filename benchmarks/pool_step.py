"""How much of a serving loop's thread the calls of an attached pool take: python -m benchmarks.pool_step

The pool has the shape of Llama 3 70B's on one of eight ranks, but small heads, so that copies take next to no time.
"""

import statistics
import time

import click
import torch

import kvtier

PAGE, CHUNK, PROMPT = 16, 256, 2048
SPEC = kvtier.KVSpec(model="benchmark", layers=80, kv_heads=1, head_dim=2, dtype="bfloat16")


def timed(call, *arguments):
    began_s = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began_s, result


def step(pool, running, count):
    for request, tokens, table in running:
        request.computed(count, tokens, table)
    pool.report_step(0.02)
    return pool.poll()


def settle(pool):
    time.sleep(0.002)
    pool.poll()


def measure(cache, requests):
    """Return the times of each kind of call."""
    pages = (PROMPT + CHUNK) // PAGE
    layers = [torch.zeros(2, requests * pages, PAGE, 1, 2, dtype=torch.bfloat16) for _ in range(SPEC.layers)]
    pool, running = cache.attach(layers), []
    times = {name: [] for name in ("request", "coming", "load", "computed, at a chunk's end", "release")}
    for number in range(requests):
        tokens, table = [number] * (PROMPT + CHUNK), list(range(number * pages, (number + 1) * pages))
        took_s, request = timed(pool.request, tokens[:PROMPT])
        times["request"].append(took_s)
        times["coming"].append(timed(getattr, request, "coming")[0])
        times["load"].append(timed(request.load, table)[0])
        while not pool.poll(timeout=10).loaded:
            pass
        request.computed(PROMPT, tokens, table)
        running.append((request, tokens, table))
        cache.flush()
    settle(pool)
    times[f"a step of {requests} requests"] = [timed(step, pool, running, PROMPT + at)[0] for at in range(1, CHUNK)]
    for request, tokens, table in running:
        times["computed, at a chunk's end"].append(timed(request.computed, PROMPT + CHUNK, tokens, table)[0])
        settle(pool)
        times["release"].append(timed(request.release, table)[0])
        settle(pool)
    return times


@click.command(help=__doc__)
@click.option("--requests", default=256, type=click.IntRange(1), show_default=True)
def main(requests):
    with kvtier.BlockingKVCache(SPEC, kvtier.Settings(host={"capacity": "1GiB"})) as cache:
        for name, times_s in measure(cache, requests).items():
            high_s = sorted(times_s)[len(times_s) * 99 // 100]
            click.echo(
                f"{name}: {1e6 * statistics.median(times_s):.0f} µs, and {1e6 * high_s:.0f} at the 99th percentile"
            )


if __name__ == "__main__":
    main()
