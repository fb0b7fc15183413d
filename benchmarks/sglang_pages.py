"""The SGLang backend beside SGLang's fast_file, through its host pool and its calls. See docs/performance.md."""

import json
import os
import random
import statistics
import time
from collections import defaultdict
from itertools import product

import click
import harness
import torch

from tests.system.sglang.pools import as_a_server, contents, kv_pools, rank_config, scattered

# isort: split
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageExtraInfo
from sglang.srt.mem_cache.storage.fast_file.fast_file_store import HiCacheFastFile
from sglang.srt.mem_cache.utils import get_hash_str

from kvtier.integrations.sglang import KVTierStorage
from kvtier.settings.units import GIB, parse_size

LAYERS, HEADS = 30, 3  # SmolLM2-135M
PROMPT_TOKENS = 8192
READ_WORKERS = (1, 4, 16)
TARGET = 2


def open_backend(name, folder, pool, total_bytes):
    if name == "kvtier":
        extra = {"interface_v1": 1, "kvtier": {"ssd": {"path": str(folder), "capacity": 4 * total_bytes}}}
        storage = KVTierStorage(rank_config(extra), {})
    else:
        extra = {"file_storage_path": str(folder), "read_workers": int(name.split()[1])}
        storage = HiCacheFastFile(rank_config(extra), pool)
    storage.register_mem_pool_host(pool)
    return storage


def in_batches(call, prompts, slots, page_tokens):
    """As SGLang's controller calls a backend: one batch after the other, each with the keys before it."""
    for keys, own in zip(prompts, slots.split(PROMPT_TOKENS), strict=True):
        for start in range(0, len(keys), STORAGE_BATCH_SIZE):
            stop = start + STORAGE_BATCH_SIZE
            indices, info = own[start * page_tokens : stop * page_tokens], HiCacheStorageExtraInfo(keys[:start])
            assert all(call(keys[start:stop], indices, info))


def timed(work):
    began_s, cpu_s = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - began_s, time.process_time() - cpu_s


def drop_from_the_page_cache(folder):
    for path in filter(os.path.isfile, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(name, parent, pool, prompts, source, dest):
    total_bytes = len(source) * pool.size_per_token
    with harness.scratch(parent) as folder:
        storage = open_backend(name, folder, pool, total_bytes)

        def put():
            in_batches(storage.batch_set_v1, prompts, source, pool.page_size)
            assert storage._cache().flush() if name == "kvtier" else os.sync() is None

        def get():
            assert all(storage.batch_exists(keys) == len(keys) for keys in prompts)
            in_batches(storage.batch_get_v1, prompts, dest, pool.page_size)

        times = {"put": timed(put)}
        blank = torch.zeros_like(pool.get_data_page(0))
        for slot in dest[:: pool.page_size].tolist():
            pool.set_from_flat_data_page(slot, blank)
        drop_from_the_page_cache(folder)
        before = harness.bytes_read_from_disk()
        times["get"] = timed(get)
        assert harness.bytes_read_from_disk() - before >= total_bytes, "the reads were not cold"
        storage.close()
    for ours, theirs in zip(source.split(1024), dest.split(1024), strict=True):
        assert contents(pool, ours) == contents(pool, theirs), "wrong bytes"
    return {work: (total_bytes / GIB / wall_s, cpu_s * GIB / total_bytes) for work, (wall_s, cpu_s) in times.items()}


def one_shape(parent, layout, page_tokens, total_bytes, rounds):
    count = max(total_bytes // (PROMPT_TOKENS * 2 * LAYERS * HEADS * 64 * 2), 1)
    pages, results = count * PROMPT_TOKENS // page_tokens, defaultdict(list)
    with as_a_server(layout, page_tokens):
        _, pool = kv_pools(pages=pages, page_tokens=page_tokens, layers=LAYERS, heads=HEADS)
        prompts = [get_hash_str([number] * PROMPT_TOKENS, None, page_size=page_tokens) for number in range(count)]
        names = ["kvtier", *(f"fast_file {workers}" for workers in READ_WORKERS)]
        for number in range(rounds):
            for name in random.Random(number).sample(names, len(names)):
                for work, figures in one_round(name, parent, pool, prompts, *scattered(pool, pages)).items():
                    results[work, name].append(figures)
    for work in ("get", "put"):
        speeds = {name: statistics.median(speed for speed, _ in results[work, name]) for name in names}
        best = max(names[1:], key=speeds.get)
        ratios = [
            ours[0] / theirs[0] for ours, theirs in zip(results[work, "kvtier"], results[work, best], strict=True)
        ]
        yield {
            "layout": layout,
            "page_tokens": page_tokens,
            "work": work,
            "best": best,
            "ratio": statistics.median(ratios),
            "least_ratio": min(ratios),
            "most_ratio": max(ratios),
            "gib_per_s": [speeds["kvtier"], speeds[best]],
            "cpu_s_per_gib": [statistics.median(cpu for _, cpu in results[work, name]) for name in ("kvtier", best)],
        }


@click.command(help=__doc__)
@harness.directory_option
@click.option("--size", default="720MiB", help="Put and got in each round.")
@click.option("--rounds", default=5)
@click.option("--layout", "layouts", multiple=True, default=("page_first", "layer_first"))
@click.option("--page-tokens", multiple=True, default=(16, 64))
@harness.json_option
def main(parent, size, rounds, layouts, page_tokens, as_json):
    rows = []
    for layout, tokens in product(layouts, page_tokens):
        for row in one_shape(parent, layout, tokens, parse_size(size), rounds):
            rows.append(row)
            click.echo(
                "{layout:12} {page_tokens:3} {work}  {gib_per_s[0]:.2f} against {gib_per_s[1]:.2f} GiB/s ({best}): "
                "{ratio:.2f} times ({least_ratio:.2f} to {most_ratio:.2f}); "
                "CPU {cpu_s_per_gib[0]:.2f} against {cpu_s_per_gib[1]:.2f} s/GiB".format(**row)
                + ("" if row["ratio"] >= TARGET else f"  under {TARGET}"),
                err=as_json,
            )
    if as_json:
        click.echo(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
