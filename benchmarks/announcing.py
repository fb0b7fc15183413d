"""How long a full store takes to be published after a restart, and how late that makes a scheduler's thread.

python -m benchmarks.announcing --blocks 1000000 --dir /mnt/nvme
"""

import argparse
import json
import tempfile
import time

import msgspec
import numpy as np
import zmq

import kvtier
from kvtier.integrations.routers import EventPublisher

CHAIN_BLOCKS, BLOCK_TOKENS, STEP_S = 500, 16, 0.005


def open_cache(folder, blocks):
    # A block of one byte and its header take two pages, and a large store counts it as four.
    settings = kvtier.Settings(ssd={"path": folder, "capacity": max(blocks * 20_000, 64 << 20)})
    return kvtier.BlockingBlockCache("benchmark", settings, note_bytes=8 * BLOCK_TOKENS)


def fill(folder, chains):
    notes = [json.dumps({"tokens": list(range(10_000, 10_000 + BLOCK_TOKENS))}).encode()] * CHAIN_BLOCKS
    with open_cache(folder, chains * CHAIN_BLOCKS) as cache:
        for chain in range(chains):
            keys = [b"%18d%18d" % (chain, at) for at in range(CHAIN_BLOCKS)]
            assert cache.put(keys, [b"x"] * CHAIN_BLOCKS, notes=notes).blocks == CHAIN_BLOCKS


def step():
    """Sleep as a scheduler waits for its GPU, and return how much too late the thread woke up."""
    began_s = time.perf_counter()
    time.sleep(STEP_S)
    return time.perf_counter() - began_s - STEP_S


def describe(delays_s):
    median, high, longest = np.percentile(delays_s, [50, 99, 100]) * 1000
    return f"late by {median:.2f} ms at the median, {high:.1f} ms at the 99th percentile, and {longest:.0f} ms at most"


def announce(folder, blocks):
    endpoint, delays_s, heard, messages = f"ipc://{folder}/events", [], 0, 0
    with open_cache(f"{folder}/store", blocks) as cache, zmq.Context() as context, context.socket(zmq.SUB) as router:
        print("Idle, a step is", describe([step() for _ in range(200)]))
        router.subscribe(b"")
        router.bind(endpoint)
        began_s = time.monotonic()
        with EventPublisher(cache, endpoint, connect=True):
            while heard < blocks:
                assert time.monotonic() - began_s < 60 + blocks / 100, f"only {heard} blocks were announced"
                delays_s.append(step())
                if router.poll(0):
                    events = msgspec.msgpack.decode(router.recv_multipart()[2])[1]
                    heard, messages = heard + sum(len(event["block_hashes"]) for event in events), messages + 1
        print(f"{heard:,} blocks took {time.monotonic() - began_s:.0f} s and {messages:,} messages")
        print("Meanwhile, a step is", describe(delays_s))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=100_000)
    parser.add_argument("--dir", default=".")
    arguments = parser.parse_args()
    chains = max(arguments.blocks // CHAIN_BLOCKS, 1)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        fill(f"{folder}/store", chains)
        announce(folder, chains * CHAIN_BLOCKS)


if __name__ == "__main__":
    main()
