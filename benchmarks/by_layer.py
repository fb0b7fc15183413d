"""How much of a load hides behind a prefill, with a real model on the CPU: python -m benchmarks.by_layer

The prefix lies in an HBM tier on the CPU. That link's rate is set so that the load takes as long as the prefill.
"""

import os
import statistics
import time

import click
import torch

import kvtier
from examples.paged_model import PAGE_TOKENS, PagedModel, Piece


class Prompt:
    """A prefix whose KV has been computed, and the new tokens after it."""

    def __init__(self, prefix, new):
        self.prefix, self.table = prefix, list(range((prefix + new) // PAGE_TOKENS + 1))
        self.tokens = torch.randint(1000, 40000, (prefix + new,), generator=torch.Generator().manual_seed(0)).tolist()
        self.model = PagedModel(len(self.table))
        self.model.step([Piece(self.tokens, 0, prefix, self.table)])
        self.prefill()
        self.wanted = self.model.pool.clone()

    def prefill(self, *before_layer):
        began_s = time.perf_counter()
        self.model.step([Piece(self.tokens, self.prefix, len(self.tokens), self.table)], *before_layer)
        return time.perf_counter() - began_s

    def serve(self, spec, settings, *, by_layer, waits=True):
        """Return the time until the load is reported, that until the prefill ends, and whether its KV is right."""
        with kvtier.BlockingKVCache(spec, settings) as cache:
            cache.put(self.tokens, kvtier.Paged(self.wanted, self.table), stop=self.prefix)
            self.model.pool.zero_()
            pool, began_s = cache.attach(self.model.pool, by_layer=by_layer), time.perf_counter()
            pool.request(self.tokens).load(self.table, stop=self.prefix, timeout=600)
            while not (loaded := pool.poll(timeout=1).loaded):
                pass
            load_s = time.perf_counter() - began_s
            self.prefill(*[pool.wait_layer] * waits)
            total_s = time.perf_counter() - began_s
        return load_s, total_s, loaded[0][1].tokens == self.prefix and torch.equal(self.model.pool, self.wanted)


def with_rate(size_bytes, load_s):
    """A move is paid for after it has started. Small chunks keep a plain load from getting much of it for nothing."""
    hbm, rate = {"capacity": 2 * size_bytes, "device": "cpu"}, f"{int(size_bytes / load_s)}B/s"
    return kvtier.Settings(chunk_tokens=32, hbm=hbm, transfer={"hbm_read_rate": rate})


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--prefix", default=2048, type=click.IntRange(256), help="Tokens that are loaded, in whole chunks.")
@click.option("--new", default=256, type=click.IntRange(1), help="Tokens that are computed.")
@click.option("--rounds", default=5, type=click.IntRange(1))
def main(prefix, new, rounds):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) - 1, 1))  # the copy keeps a core
    prompt = Prompt(prefix := prefix - prefix % 256, new)
    spec, rows = kvtier.KVSpec(**prompt.model.facts), []
    size_bytes = prefix * spec.bytes_per_token
    for _ in range(rounds):
        settings = with_rate(size_bytes, prompt.prefill())
        load_s, in_turn_s, is_right = prompt.serve(spec, settings, by_layer=False)
        _, overlapped_s, is_right_too = prompt.serve(spec, settings, by_layer=True)
        if not (is_right and is_right_too):
            raise click.ClickException("The run does not count: the KV differs from that with no cache.")
        rows.append((load_s, in_turn_s - load_s, overlapped_s, overlapped_s / in_turn_s))
    if prompt.serve(spec, with_rate(size_bytes, 4 * load_s), by_layer=True, waits=False)[2]:
        raise click.ClickException("The run does not count: the KV is right even if the model does not wait.")
    click.echo(f"CPU only. {prefix} tokens ({size_bytes / 2**20:.0f} MiB) are loaded, and {new} are computed.")
    for name, values in zip(
        ("Load, s", "Prefill, s", "Both, by layer, s", "Of their sum"), zip(*rows, strict=True), strict=True
    ):
        click.echo(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
