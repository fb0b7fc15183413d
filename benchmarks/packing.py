"""How far real KV shrinks, and how fast each kernel packs and unpacks it: python -m benchmarks.packing"""

import mmap
import random
import statistics
import time
from collections import defaultdict
from functools import partial

import click
import numpy as np

from benchmarks.real_kv import MODEL, payloads, real_kv
from kvtier import native
from kvtier.memory.buffers import copy_runs
from kvtier.settings.units import GIB, KIB, MIB
from kvtier.tiers.packing import pack, unpack

MODELS = MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-160m", "openai-community/gpt2"
BLOCK_BYTES, BLOCKS = 2 * MIB, 96  # far more than the CPU's caches hold


def ratio(blocks):
    return sum(block.nbytes for block in blocks) / sum(len(pack(block.tobytes(), 0)[0]) for block in blocks)


def print_ratios(models):
    click.echo("| Model | Bytes a token | 16 tokens | 256 tokens | 16 KiB |\n|---|---|---|---|---|")
    for model in models:
        short, long = payloads(model, 16), payloads(model, 256)
        ratios = ratio(short), ratio(long), ratio(short.reshape(-1, 16 * KIB // short.itemsize))
        click.echo(f"| {model} | {short[0].nbytes // 16:,} | {' | '.join(f'{each:.3f}' for each in ratios)} |")


class Memory:
    """Room for the blocks, on huge pages."""

    def __init__(self, contents=0):
        mapping = mmap.mmap(-1, BLOCKS * BLOCK_BYTES, mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(mapping, np.uint8)
        self.bytes[:] = contents

    def runs(self, run_bytes=BLOCK_BYTES):
        """Each block's runs, which lie anywhere."""
        starts = np.random.default_rng(0).permutation(len(self.bytes) // run_bytes) * run_bytes + self.bytes.ctypes.data
        return list(np.stack([starts, np.full_like(starts, run_bytes)], 1).astype(np.uint64).reshape(BLOCKS, -1, 2))


def rate(work, size_bytes=BLOCKS * BLOCK_BYTES):
    began_s = time.thread_time()
    result = work()
    return size_bytes / GIB / (time.thread_time() - began_s), result


def round_trip(kernel, source, stored, back, bypass_caches):
    """Return the rates of packing and of unpacking."""
    module = native.MODULE
    pairs = list(zip(source, stored, strict=True))
    packing, savings = rate(lambda: [module.pack_runs(kernel, *pair, BLOCK_BYTES, 0) for pair in pairs])
    triples = list(zip(stored, back, savings, strict=True))
    unpacking, intact = rate(
        lambda: [module.unpack_runs(kernel, a, b, BLOCK_BYTES, saving, bypass_caches) for a, b, saving in triples]
    )
    assert all(intact)
    return packing, unpacking


def print_rates(kernels, rounds):
    kv = Memory(real_kv(BLOCKS * BLOCK_BYTES))
    noise = Memory(np.frombuffer(np.random.default_rng(0).bytes(len(kv.bytes)), np.uint8))
    stored, back = Memory(), Memory()

    def trial(kernel, source=kv, run_bytes=BLOCK_BYTES, in_place=False, bypass_caches=True):
        back.bytes[:] = source.bytes if in_place else 0
        if in_place:
            sides = [back.runs()] * 3
        elif run_bytes < BLOCK_BYTES:  # the KV is first laid out in those runs, as a paged pool would hold it
            round_trip(kernel, source.runs(), stored.runs(), back.runs(run_bytes), False)
            sides = [back.runs(run_bytes), stored.runs(), back.runs(run_bytes)]
        else:
            sides = [source.runs(), stored.runs(), back.runs()]
        rates = round_trip(kernel, *sides, bypass_caches)
        if run_bytes < BLOCK_BYTES:
            round_trip(kernel, back.runs(run_bytes), stored.runs(), back.runs(), False)
        assert np.array_equal(back.bytes.view(np.uint64), source.bytes.view(np.uint64))
        return rates

    def copy(blocks_at_once):
        source, dest = ([runs.tolist() for runs in side.runs()] for side in (kv, back))
        parts = [slice(first, first + blocks_at_once) for first in range(0, BLOCKS, blocks_at_once)]
        return [rate(lambda: [copy_runs(source[part], dest[part]) for part in parts])[0]] * 2

    def with_numpy():
        packing, (packed, _) = rate(lambda: pack(kv.bytes[:BLOCK_BYTES].data, 0), BLOCK_BYTES)
        return packing, rate(lambda: unpack(packed, BLOCK_BYTES), BLOCK_BYTES)[0]

    trials = {"A copy by `memmove`": partial(copy, 1), "A copy past the caches": partial(copy, BLOCKS)}
    for kernel in kernels:
        trials[kernel] = partial(trial, kernel)
    trials |= {
        f"{kernels[0]}, unpacking through the caches": partial(trial, kernels[0], bypass_caches=False),
        f"{kernels[0]}, in place": partial(trial, kernels[0], in_place=True, bypass_caches=False),
        f"{kernels[0]}, in place, past the caches": partial(trial, kernels[0], in_place=True),
        f"{kernels[0]}, in scattered runs of 4 KiB": partial(trial, kernels[0], run_bytes=4 * KIB),
        f"{kernels[0]}, in scattered runs of 256 bytes": partial(trial, kernels[0], run_bytes=256),
        f"{kernels[0]}, random bytes, which stay raw": partial(trial, kernels[0], noise),
        "numpy": with_numpy,
    }
    found = defaultdict(list)
    for _ in range(rounds):
        for name in random.sample(list(trials), len(trials)):
            found[name].append(trials[name]())
    click.echo("| GiB of raw bytes per CPU-second | Pack | Unpack |\n|---|---|---|")
    for name in trials:
        packing, unpacking = map(statistics.median, zip(*found[name], strict=True))
        click.echo(f"| {name} | {packing:.1f} | {unpacking:.1f} |")


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=MODELS, help="A Hugging Face model; can be repeated.")
@click.option("--ratios/--no-ratios", default=True, help="The ratios need torch, transformers and the models.")
@click.option("--rounds", default=7, help="Rounds of the rates, in a shuffled order. 0 leaves them out.")
def main(models, ratios, rounds):
    if ratios:
        print_ratios(models)
        click.echo()
    if rounds and native.MODULE is None:
        raise click.ClickException("The rates need the C module. Run `make setup` with a C compiler installed.")
    if rounds:
        print_rates(native.MODULE.packing_kernels(), rounds)


if __name__ == "__main__":
    main()
