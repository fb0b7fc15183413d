"""The trials of benchmarks/gpu.py. Each checks the bytes that it has moved."""

import asyncio
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import harness
import torch

import kvtier
from kvtier.settings.units import GIB, MIB

DEVICE = "cuda"
MODELS = {"Llama-3-8B": (32, 8, 128), "Llama-3-70B": (80, 8, 128), "SmolLM2-135M": (30, 3, 64)}
FORMS = ("dense", "paged", "paged per layer", "token slots per layer")
PARTS = ("host", "hbm", "ssd", "matmul", "short", "busy", "both", "numa", "layers", "pool")
CHUNK_TOKENS, PAGE_TOKENS = 256, 16
PRODUCTS, MATMUL_TURNS = 250, 5
NUMA_NODES = Path("/sys/devices/system/node")
READ_BYTES, READERS = 2 * MIB, 16


def require(holds, what):
    if not holds:
        raise click.ClickException(f"The run does not count: {what}.")


async def seconds(work, *arguments):
    """Time a call from before its arguments are checked until its bytes have arrived."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = await work(*arguments)
    return time.perf_counter() - began, result


async def memcpy(dest, source):
    dest.copy_(source, non_blocking=True)
    torch.cuda.current_stream().synchronize()


class Sequence:
    """One prompt's KV in one of the forms: random bits, or zeros. Pages lie in random order in a larger pool."""

    def __init__(self, spec, tokens, form, *, filled):
        def make(*shape):
            bits = torch.zeros(shape, dtype=torch.int16, device=DEVICE)
            return (bits.random_(-(2**15), 2**15) if filled else bits).view(torch.bfloat16)

        layers, planes, _, *token = spec.shape(tokens)
        page_tokens = 1 if form == "token slots per layer" else PAGE_TOKENS
        pages = tokens // page_tokens * 5 // 4
        self.table = table = torch.randperm(pages)[: tokens // page_tokens]
        if form == "dense":
            self.kv = self.layers = make(*spec.shape(tokens))
            self.table = slice(None)
        elif form == "paged":
            self.layers = make(layers, planes, pages, page_tokens, *token)
            self.kv = kvtier.Paged(self.layers, table)
        elif form == "paged per layer":
            self.layers = [make(planes, pages, page_tokens, *token) for _ in range(layers)]
            self.kv = kvtier.Paged(self.layers, table)
        else:
            self.layers = [[make(pages, *token) for _ in range(planes)] for _ in range(layers)]
            self.kv = kvtier.Paged(self.layers, table, axes="layer kv token head dim", page_tokens=1)

    def bits(self):
        return torch.cat([plane.view(torch.int16)[self.table].flatten() for layer in self.layers for plane in layer])


class Trials:
    """One model's. Each returns {(work, form): (its figure, the reference's)}, measured side by side."""

    def __init__(self, model, total_bytes, matrix_rows, directory, order):
        layers, heads, dim = MODELS[model]
        self.spec = kvtier.KVSpec(model=model, layers=layers, kv_heads=heads, head_dim=dim, dtype="bfloat16")
        chunks = max(total_bytes // (CHUNK_TOKENS * self.spec.bytes_per_token), 1)
        self.tokens = list(range(chunks * CHUNK_TOKENS))
        self.size_bytes = len(self.tokens) * self.spec.bytes_per_token
        self.directory, self.order, self.caches = directory, order, {}
        self.matrix = torch.randn(matrix_rows, matrix_rows, dtype=torch.bfloat16, device=DEVICE)
        self.on_gpu = torch.empty(self.size_bytes, dtype=torch.uint8, device=DEVICE).random_()
        self.pinned = self.on_gpu.cpu().pin_memory()

    async def open(self, stack, parts):
        """Return the trials of these parts."""
        room = {"capacity": 2 * self.size_bytes}
        hbm, ssd = {"capacity": self.size_bytes, "device": DEVICE}, {"capacity": max(4 * self.size_bytes, 2 * GIB)}
        setups = {"host": {"host": room}}
        trials = [partial(self.round_trip, "host", form) for form in FORMS if "host" in parts]
        if "hbm" in parts:
            setups |= {"hbm": {"hbm": hbm}, "hbm+host": {"hbm": hbm, "host": room}}
            trials += [partial(self.round_trip, "hbm", FORMS[2]), self.between_tiers]
        if "ssd" in parts:
            setups["ssd"] = {"ssd": ssd | {"path": self.directory / "alone"}}
            setups["host+ssd"] = {"host": room, "ssd": ssd | {"path": self.directory / "behind"}}
            trials += [self.from_disk, partial(self.round_trip, "host+ssd", FORMS[2])]
        trials += [partial(self.beside_matmul, work) for work in ("put", "get") if "matmul" in parts]
        for name, tiers in setups.items():
            self.caches[name] = await stack.enter_async_context(self.cache(**tiers))
        if "numa" in parts and (node := self.far_node()) is not None:
            far = self.cache(host=room, gpu={"device": DEVICE, "numa_node": node})
            self.caches["host on the far NUMA node"] = await stack.enter_async_context(far)
            trials.append(partial(self.round_trip, "host on the far NUMA node", FORMS[2]))
        for interval_s in (sys.getswitchinterval(), harness.SHORT_SWITCH_INTERVAL_S) if "busy" in parts else ():
            trials.append(partial(self.beside_busy_thread, interval_s))
        others = {"short": self.short_get, "both": self.both_ways, "layers": self.by_layer, "pool": self.attached}
        return trials + [trial for part, trial in others.items() if part in parts]

    def cache(self, **given):
        settings = {"eviction": "lru", "transfer": {"timeout": 60}, "gpu": {"device": DEVICE}}
        return kvtier.KVCache(self.spec, kvtier.Settings(**settings | given))

    def host_facts(self):
        host = self.caches["host"].stats()["tiers"]["host"]
        return {name: host[name] for name in ("capacity_bytes", "pinned_bytes", "numa_node")}

    def far_node(self):
        """Return the NUMA node with memory that is furthest from the GPU's, or None if that is unknown or the same."""
        if (own := self.host_facts()["numa_node"]) is None:
            return None
        nodes = sorted(int(path.name[4:]) for path in NUMA_NODES.glob("node[0-9]*"))
        distances = dict(zip(nodes, map(int, (NUMA_NODES / f"node{own}/distance").read_text().split()), strict=True))
        has_memory = [n for n in nodes if int((NUMA_NODES / f"node{n}/meminfo").read_text().split()[3])]
        return max((node for node in has_memory if node != own), key=distances.get, default=None)

    def pair(self, form):
        return [Sequence(self.spec, len(self.tokens), form, filled=filled) for filled in (True, False)]

    def check(self, hit, tier, source, dest):
        require(hit.by_tier == {tier: len(self.tokens)}, f"{hit} did not all come from {tier}")
        require(torch.equal(source.bits(), dest.bits()), "the bytes differ")

    def rate(self, taken_s):
        return self.size_bytes / taken_s / GIB

    async def bus(self, work):
        ends = (self.pinned, self.on_gpu) if work == "put" else (self.on_gpu, self.pinned)
        return self.rate((await seconds(memcpy, *ends))[0])

    async def emptied(self, name):
        await self.caches[name].purge(everything=True)
        return self.caches[name]

    async def round_trip(self, name, form):
        cache, (source, dest) = await self.emptied(name), self.pair(form)
        put_s, _ = await seconds(cache.put, self.tokens, source.kv)
        await cache.flush()
        get_s, hit = await seconds(cache.get, self.tokens, dest.kv)
        self.check(hit, name.replace("+", " ").split()[0], source, dest)
        return {
            (f"put to {name}", form): (self.rate(put_s), await self.bus("put")),
            (f"get from {name}", form): (self.rate(get_s), await self.bus("get")),
        }

    async def between_tiers(self):
        async def put_through(tenant, kv):
            await cache.put(self.tokens, kv, tenant=tenant)
            await cache.flush()

        async def pages(tenant):
            async with cache.request(self.tokens, tenant=tenant) as request:
                return await request.pages()

        cache, (source, dest) = await self.emptied("hbm+host"), self.pair("dense")
        down_s, _ = await seconds(put_through, "first", source.kv)
        await put_through("takes its place", dest.kv)
        up_s, hit = await seconds(pages, "first")
        dest.layers, dest.table = hit.kv.pool, hit.kv.block_table
        self.check(hit, "host", source, dest)
        return {
            ("HBM tier to host", "put, flush"): (self.rate(down_s), await self.bus("put")),
            ("host to HBM tier", "pages()"): (self.rate(up_s), await self.bus("get")),
        }

    async def from_disk(self):
        """The reference is the slower of the bus and plain O_DIRECT reads of a file with the same bytes."""

        async def plain():
            with ThreadPoolExecutor(READERS) as readers:
                list(readers.map(lambda at: os.preadv(fd, [memory[at : at + READ_BYTES]], at), offsets))

        cache, (source, dest) = await self.emptied("ssd"), self.pair(FORMS[2])
        await cache.put(self.tokens, source.kv)
        require(await cache.flush(), "the put did not reach the disk")
        memory, offsets = harness.huge_pages(self.size_bytes), range(0, self.size_bytes, READ_BYTES)
        memory[:] = source.bits().view(torch.uint8).cpu().numpy()
        fd = os.open(self.directory / "plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            for at in offsets:
                os.pwrite(fd, memory[at : at + READ_BYTES], at)
            os.fsync(fd)
            taken, calls = {}, {"plain": plain, "get": partial(cache.get, self.tokens, dest.kv)}
            for name in self.order.sample(list(calls), len(calls)):
                before = harness.bytes_read_from_disk()
                taken[name] = await seconds(calls[name])
                require(harness.bytes_read_from_disk() - before >= self.size_bytes, f"the {name} reads were not cold")
        finally:
            os.close(fd)
        self.check(taken["get"][1], "ssd", source, dest)
        slower = min(self.rate(taken["plain"][0]), await self.bus("get"))
        return {("get from ssd", FORMS[2]): (self.rate(taken["get"][0]), slower)}

    async def beside_matmul(self, work):
        """Queue products on a stream of their own, and transfer for as long as they run."""

        async def products(transfer):
            began, ended, moves = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), 0
            torch.cuda.synchronize()
            with torch.cuda.stream(compute):
                began.record()
                for _ in range(PRODUCTS // 3):
                    torch.mm(matrix, matrix, out=product)
                ended.record()
            began_s = time.perf_counter()
            while transfer and not (moves and ended.query()):
                await transfer()
                moves += 1
            ended.synchronize()
            return began.elapsed_time(ended), moves * self.rate(time.perf_counter() - began_s)

        async def put():
            latest["tenant"] = str(self.order.random())
            require((await cache.put(self.tokens, source.kv, **latest)).reason is None, "a put fell short")

        async def get():
            self.hit = await cache.get(self.tokens, dest.kv, **latest)
            require(self.hit.reason is None, "a get fell short")

        cache, (source, dest), latest = await self.emptied("host"), self.pair(FORMS[2]), {}
        matrix = self.matrix
        product, compute = matrix @ matrix, torch.cuda.Stream()
        await put()
        ends = (self.pinned, self.on_gpu) if work == "put" else (self.on_gpu, self.pinned)
        transfers = {"none": None, "bare": partial(memcpy, *ends), "own": put if work == "put" else get}
        runs = {name: [] for name in transfers}
        for turn in range(MATMUL_TURNS + 1):  # a card's clock swings under its power limit, most of all at first
            for name in self.order.sample(list(transfers), 3):
                runs[name].append(await products(transfers[name] if turn else None))
        found = {name: [statistics.mean(column) for column in zip(*own[1:], strict=True)] for name, own in runs.items()}
        if work == "put":
            await get()
        self.check(self.hit, "host", source, dest)
        slowdowns = [100 * (found[name][0] / found["none"][0] - 1) for name in ("own", "bare")]
        return {
            (f"{work} beside a matmul", FORMS[2]): (found["own"][1], found["bare"][1]),
            (f"matmul beside a {work}", "% slower"): tuple(slowdowns),
        }

    async def short_get(self):
        cache, (source, dest) = await self.emptied("host"), self.pair(FORMS[2])
        short, taken_ms = Sequence(self.spec, CHUNK_TOKENS, FORMS[2], filled=False), []
        await cache.put(self.tokens, source.kv)
        for beside in (True, False):
            long = asyncio.ensure_future(cache.get(self.tokens, dest.kv) if beside else asyncio.sleep(0))
            await asyncio.sleep(0.002)
            began = time.perf_counter()
            await cache.get(self.tokens[:CHUNK_TOKENS], short.kv)
            taken_ms.append(1000 * (time.perf_counter() - began))
            if hit := await long:
                self.check(hit, "host", source, dest)
        planes = 2 * self.spec.layers
        leading = source.bits().view(planes, len(self.tokens), -1)[:, :CHUNK_TOKENS]
        require(torch.equal(short.bits(), leading.flatten()), "the bytes differ")
        return {("one chunk's get, beside a long one and alone", "ms"): tuple(taken_ms)}

    async def beside_busy_thread(self, interval_s):
        """The reference runs beside the same thread."""
        cache, (source, dest) = await self.emptied("host"), self.pair(FORMS[2])
        with harness.busy_thread(interval_s):
            put_s, _ = await seconds(cache.put, self.tokens, source.kv)
            get_s, hit = await seconds(cache.get, self.tokens, dest.kv)
            rates = {"put": (self.rate(put_s), await self.bus("put")), "get": (self.rate(get_s), await self.bus("get"))}
        self.check(hit, "host", source, dest)
        beside = f"beside a busy Python thread, switch interval {1000 * interval_s:g} ms"
        return {(f"{work} {beside}", FORMS[2]): both for work, both in rates.items()}

    async def both_ways(self):
        async def own():
            stored, hit = await asyncio.gather(
                cache.put(self.tokens, source.kv, tenant="other"), cache.get(self.tokens, dest.kv)
            )
            require(stored.reason is None, "a put fell short")
            return hit

        async def bare():
            for stream, ends in zip(streams, [(self.on_gpu, self.pinned), (pinned, on_gpu)], strict=True):
                with torch.cuda.stream(stream):
                    ends[0].copy_(ends[1], non_blocking=True)
            torch.cuda.synchronize()

        cache, (source, dest) = await self.emptied("host"), self.pair(FORMS[2])
        streams, on_gpu = [torch.cuda.Stream(), torch.cuda.Stream()], self.on_gpu.clone()
        pinned = torch.empty_like(self.pinned, pin_memory=True)
        await cache.put(self.tokens, source.kv)
        (own_s, hit), (bare_s, _) = await seconds(own), await seconds(bare)
        self.check(hit, "host", source, dest)
        return {("a put and a get at once", FORMS[2]): (2 * self.rate(own_s), 2 * self.rate(bare_s))}

    async def by_layer(self):
        """The prefill is a product for each layer, as often as makes it about as long as the load."""

        async def load(by_layer, layers, products):
            hit = await cache.get(self.tokens, dest.kv, by_layer=by_layer)
            for layer in range(layers):
                hit.wait_layer(layer)
                for _ in range(products):
                    torch.mm(matrix, matrix, out=product)
            torch.cuda.current_stream().synchronize()
            return hit

        async def timed(*arguments):
            taken_s, hit = await seconds(load, *arguments)
            await hit.copied
            return 1000 * taken_s, hit

        cache, (source, dest), layers = await self.emptied("host"), self.pair(FORMS[2]), self.spec.layers
        matrix = self.matrix[: len(self.matrix) // 2, : len(self.matrix) // 2].contiguous()
        product = matrix @ matrix
        await cache.put(self.tokens, source.kv)
        all_ms, hit = await timed(True, layers, 0)
        self.check(hit, "host", source, dest)
        (first_ms, _), (plain_ms, _), (one_each_ms, _) = [
            await timed(*own) for own in [(True, 1, 0), (False, 0, 0), (False, layers, 1)]
        ]
        products = min(max(round(plain_ms / max(one_each_ms - plain_ms, 1e-3)), 1), PRODUCTS // layers * 4)
        overlapped_ms, in_turn_ms = [(await timed(by_layer, layers, products))[0] for by_layer in (True, False)]
        return {
            ("get by layer", FORMS[2]): (self.rate(all_ms / 1000), await self.bus("get")),
            ("the first layer of a get, by layer and not", "ms"): (first_ms, plain_ms),
            ("a load and a prefill, by layer and not", "ms"): (overlapped_ms, in_turn_ms),
        }

    async def attached(self):
        async def save():
            request.computed(len(self.tokens), tokens, source.table)
            await cache.flush()

        async def load():
            request.load(dest.table)
            while not (loaded := (await pools[1].poll(timeout=60)).loaded):
                pass
            return loaded[0][1]

        cache, (source, dest), tokens = await self.emptied("host"), self.pair(FORMS[2]), [*self.tokens, 0]
        pools = [cache.attach(own.layers) for own in (source, dest)]
        request = pools[0].request(tokens)
        save_s, _ = await seconds(save)
        request.release()
        request = pools[1].request(tokens)
        load_s, hit = await seconds(load)
        request.release()
        self.check(hit, "host", source, dest)
        return {
            ("an attached pool's save", FORMS[2]): (self.rate(save_s), await self.bus("put")),
            ("an attached pool's load", FORMS[2]): (self.rate(load_s), await self.bus("get")),
        }
