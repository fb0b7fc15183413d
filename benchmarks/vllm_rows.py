"""kvtier beside vLLM's own `fs` tier, each under vLLM's real tiering manager and RAM tier, with no model.

Several requests store their prompts at once, and then load them from the drive. The tiers take turns in each round.
A step makes the calls that vLLM's scheduler makes, and then sleeps, as the scheduler does while the GPU computes.
"""

import dataclasses
import json
import logging
import os
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import click
import harness
import numpy as np
from vllm import EngineArgs
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload import base as offload
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from kvtier.integrations.vllm.config import transfer_config
from kvtier.integrations.vllm.tier import STARTING, EngineConfig, KVTier
from kvtier.settings.units import GIB, MIB, format_size, parse_size
from tests.system.engine_environment import MODEL
from tests.system.vllm import cache_managers
from tests.system.vllm.offloading import settings_file

PAGE = 16
MAX_ROWS = 512  # of one request
COMPUTED = offload.StoreTrigger.ON_COMPUTE


class Scheduler:
    """The scheduler's side of one tier. It adds up the time for which its own thread is busy or waits for a lock."""

    def __init__(self, manager, step_s):
        self.manager, self._step_s = manager, step_s
        (self.tier,) = manager.secondary_tiers
        self._is_kvtier = isinstance(self.tier, KVTier)
        self._steps, self._busy_s = 0, 0.0

    def put(self, prompts, contents):
        """Time the storing of these prompts, from when the GPU has copied their rows until they are durable."""
        with self._busy():
            requests = [self._open(pages) for pages in prompts]
        while self._look_up(requests, lambda results: results == [offload.LookupResult.MISS]):
            pass
        copied = []
        for (context, keys), own in zip(requests, contents, strict=True):
            with self._busy():
                rows = self.manager.prepare_store(keys, context, trigger=COMPUTED).store_spec.chunk_ids
            self._rows()[rows] = own
            copied.append(offload.CompletedTransfer(keys, context, COMPUTED))
        os.sync()
        began_s = time.perf_counter()
        while self._end_step(copied):
            copied = []
        if self._is_kvtier:
            self.tier.thread.submit(self.tier.store.cache.flush()).result()
        else:
            os.sync()
        return self._finish(requests, time.perf_counter() - began_s, contents.nbytes)

    def get(self, prompts, contents):
        """Time the loading of these prompts, from their arrival until the GPU could copy their rows."""
        with self.manager.lock:
            self.manager.reset_cache()
            self.manager.on_reset_flushed()
        self._rows()[:] = 0
        os.sync()
        read_bytes, began_s = harness.bytes_read_from_disk(), time.perf_counter()
        with self._busy():
            requests = [self._open(pages) for pages in prompts]
        waiting = requests
        while waiting := self._look_up(waiting, _are_loaded):
            pass
        took_s = time.perf_counter() - began_s
        if harness.bytes_read_from_disk() - read_bytes < contents.nbytes:
            raise click.ClickException("Not all rows came from a drive. Pass a --dir that takes direct I/O.")
        for (context, keys), own in zip(requests, contents, strict=True):
            with self.manager.lock:
                rows = self.manager.prepare_load(keys, context).chunk_ids
                self.manager.complete_load(keys, context)
            if not harness.same_bytes(self._rows()[rows], own):
                raise click.ClickException("A load gave wrong bytes.")
        return self._finish(requests, took_s, contents.nbytes)

    def idle_step_s(self):
        """Return the time of a step in which nothing is stored or loaded, as most steps of decoding are."""
        times_s = []
        for _ in range(50):
            self._end_step()
            times_s.append(self._busy_s)
            self._steps, self._busy_s = 0, 0.0
        return statistics.median(times_s)

    def _open(self, request):
        name, keys = request.request_id, [offload.make_offload_key(own, 0) for own in request.block_hashes]
        context = offload.ReqContext(name, _offload_key_positions={key: PAGE * at for at, key in enumerate(keys, 1)})
        if self._is_kvtier:  # as its connector does
            self.tier.announce(request, 0, is_identified=True)
        self.manager.on_new_request(context)
        return context, keys

    def _look_up(self, requests, is_done):
        """Run one step, and return the requests that must wait for another."""
        waiting = []
        with self._busy():
            for context, keys in requests:
                if self._is_kvtier and self.tier.is_looking_up(context.req_id):
                    waiting.append((context, keys))
                    continue
                results = []
                for key in keys:
                    results.append(self.manager.lookup(key, context))
                    if results[-1] is offload.LookupResult.MISS:
                        break
                if offload.LookupResult.RETRY not in results and results[-1] is not offload.LookupResult.MISS:
                    self.manager.commit_hits(keys, context)
                if not is_done(results):
                    waiting.append((context, keys))
        self._end_step(live=[context.req_id for context, _ in requests])
        return waiting

    def _end_step(self, copied=(), live=()):
        """Return whether the tier still has work."""
        with self._busy():
            self.manager.on_schedule_end(offload.ScheduleEndContext((), (), live))
        time.sleep(self._step_s)
        self._steps += 1
        with self._busy():
            return self.manager.on_step_end(offload.StepEndContext(copied)).pending

    def _finish(self, requests, took_s, size_bytes):
        with self._busy():
            for context, _ in requests:
                self.manager.on_request_finished(context)
        figures = {"GiB/s": size_bytes / GIB / took_s, "ms a step": 1e3 * self._busy_s / self._steps}
        figures["ms a request"] = 1e3 * self._busy_s / len(requests)
        self._steps, self._busy_s = 0, 0.0
        return figures

    @contextmanager
    def _busy(self):
        began_s = time.perf_counter()
        with self.manager.lock:
            yield
        self._busy_s += time.perf_counter() - began_s

    def _rows(self):
        return np.asarray(self.manager.primary_tier.get_kv_memoryview()).view(np.uint8)


def _are_loaded(results):
    if results[-1] is offload.LookupResult.MISS:
        raise click.ClickException("A row that was stored is missing.")
    return set(results) == {offload.LookupResult.HIT}


@contextmanager
def tiering(engine, tier, row_bytes, rows):
    """Yield vLLM's manager over a RAM tier of so many rows, and over this secondary tier."""
    given = build_offloading_config(*engine)
    extra = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": rows * row_bytes, "secondary_tiers": [tier]}
    own = {"worker_kv_bytes_per_block": row_bytes, "extra_config": extra, "engine_id": os.urandom(8).hex()}
    STARTING.set(engine)
    manager = TieringOffloadingSpec(dataclasses.replace(given, **own)).get_manager()
    try:
        yield manager
    finally:
        manager.shutdown()


def measure(engine, folder, row_bytes, request_bytes, requests, rounds, threads, step_s):
    """Return each tier's median figures."""
    rows = min(max(request_bytes // row_bytes, 1), MAX_ROWS)
    contents = harness.huge_pages(requests * rows * row_bytes, seed=0).reshape(requests, rows, row_bytes)
    ssd = {"path": str(folder / "store"), "capacity": 2 * (rounds + 1) * contents.nbytes + 256 * MIB}
    tiers = {"kvtier": {"type": "KVTier", "module_path": "kvtier.integrations.vllm", "settings": {"ssd": ssd}}}
    for count in threads:
        own = {"root_dir": str(folder / f"fs{count}"), "n_read_threads": count, "n_write_threads": count}
        tiers[f"fs, {count} + {count} threads"] = {"type": "fs"} | own
    ram_rows = 2 * requests * rows  # kvtier drops stores once half of the RAM tier waits to be written
    samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        schedulers = {
            name: Scheduler(stack.enter_context(tiering(engine, tier, row_bytes, ram_rows)), step_s)
            for name, tier in tiers.items()
        }
        for number in range(rounds + 1):
            pages = [[random.getrandbits(256) for _ in range(rows)] for _ in range(requests)]
            contents[:, :, 0] = number  # so that no other round's rows would pass
            for name in random.sample(list(tiers), len(tiers)):
                figures = {}
                for call in "put", "get":
                    prompts = [cache_managers.request_of_pages(f"{call} {own[0]}", own, PAGE) for own in pages]
                    found = getattr(schedulers[name], call)(prompts, contents)
                    figures |= {f"{call} {unit}": value for unit, value in found.items()}
                figures["idle ms a step"] = 1e3 * schedulers[name].idle_step_s()
                for figure, value in figures.items() if number else ():  # the first round warms up
                    samples[name][figure].append(value)
    return {name: {figure: statistics.median(own) for figure, own in samples[name].items()} for name in tiers}


def report(results):
    """Print kvtier's figures beside the best that any setting of the fs tier reached for each."""
    figures = list(next(iter(results.values()))["kvtier"])
    harness.row("Row", "Tier", *figures)
    for size, tiers in results.items():
        for name, own in tiers.items():
            harness.row(size, name, *(f"{own[figure]:.3g}" for figure in figures))
        files = [own for name, own in tiers.items() if name != "kvtier"]
        best = {figure: (max if "GiB/s" in figure else min)(own[figure] for own in files) for figure in figures}
        harness.row(size, "kvtier / best fs", *(f"{tiers['kvtier'][figure] / best[figure]:.2f}" for figure in figures))


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--row", "sizes", multiple=True, default=["16KiB", "192KiB", "2MiB", "32MiB"])
@click.option("--request-size", default="64MiB", help=f"The rows of one request, of which there are 1 to {MAX_ROWS}.")
@click.option("--requests", default=8, type=click.IntRange(1), help="At once.")
@click.option("--rounds", default=5, type=click.IntRange(1))
@click.option("--threads", multiple=True, default=[1, 2, 16], help="Of the fs tier, for reads and for writes each.")
@click.option("--step-ms", default=5.0, help="How long the GPU takes for a step.")
@harness.json_option
def main(parent, sizes, request_size, requests, rounds, threads, step_ms, as_json):
    if any(parse_size(size) % 4096 or not parse_size(size) for size in sizes):
        raise click.UsageError("vLLM's rows are multiples of 4 KiB.")
    logging.disable(logging.WARNING)  # vLLM logs to stdout
    with harness.scratch(parent) as folder:
        options = {"kv_transfer_config": transfer_config(settings_file(folder)), "block_size": PAGE}
        config = EngineArgs(str(MODEL), enforce_eager=True, **options).create_engine_config()
    engine, results = EngineConfig(config, KVCacheConfig(0, [], [cache_managers.full(PAGE)])), {}
    for row_bytes in map(parse_size, sizes):
        with harness.scratch(parent) as folder:
            workload = parse_size(request_size), requests, rounds, threads, step_ms / 1e3
            results[format_size(row_bytes)] = measure(engine, folder, row_bytes, *workload)
    click.echo(json.dumps(results)) if as_json else report(results)


if __name__ == "__main__":
    main()
