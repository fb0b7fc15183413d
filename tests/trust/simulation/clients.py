"""What the callers do. Each call is checked against the model, some are cancelled, and some meet an exception."""

import asyncio
import math
import mmap
import sys

import kvtier
from kvtier.api.block_cache import namespace_digest
from kvtier.keys import block_keys, tenant_digest
from kvtier.memory.copier import Copier
from kvtier.memory.staging import Staging
from kvtier.tiers.ssd.tier import SsdTier
from tests.support.blocks import KIB
from tests.support.errors import Injected, Injector
from tests.trust.simulation.model import POISON, Chain

NAMESPACES, TENANTS = ("model a", "model b"), ("user-39390", "user-60723", "cy")  # two are alike in 32 bits

_SIZES = (8, 1000, 4 * KIB, 4 * KIB, 8 * KIB, 12 * KIB + 24, 16 * KIB, 40 * KIB, 96 * KIB)
_SLACK_S = 0.15  # for copies that are under way at the deadline
_POINTS = [(Copier, "copy"), (Staging, "take"), (SsdTier, "read"), (SsdTier, "write")]


class Clients:
    def __init__(self, machine, drives, model, random, note):
        self.names = {}
        """The model's name for each of the engine's keys."""
        self._machine, self._drives, self._model, self._random, self._note = machine, drives, model, random, note
        self._chains, self._returned, self._unflushed, self._unsettled = [], [], {}, {}
        self._sizes = random.sample(_SIZES, random.randint(1, 4))
        self._cancel_odds = random.choice([0, 0.1, 0.4])
        self._acts = {self.put: 8, self.get: 8, self.request: 3, self.flush: 3, self.find: 1, self.pause: 1}
        self._acts[self.purge] = random.choice([0, 0.3, 1] if len(drives.each) == 1 else [0, 1, 3])
        self._injector = Injector(machine.monkeypatch, _POINTS)
        self._acts[self.set_trap] = random.choice([0, 0, 2])
        self._acts[self.get_twice] = 1

    async def work(self, process, calls):
        for _ in range(calls):
            (act,) = self._random.choices(list(self._acts), self._acts.values())
            try:
                await self.maybe_cancelled(process, act(process))
            except Injected as error:
                self._note(process, "raised", error)
                self._model.checked["exceptions"] += 1

    async def set_trap(self, process):
        """Have one of the next transfers, in any process, raise an exception that kvtier does not expect."""
        self._injector.arm(self._random.choice(_POINTS), self._random.randrange(4))

    def clear_trap(self):
        self._injector.disarm()

    async def maybe_cancelled(self, process, work):
        if self._random.random() >= self._cancel_odds:
            return await work

        async def doomed():
            await self._machine.cancel_at(work, int(self._random.expovariate(0.4)))

        await asyncio.wait([task := process.spawn(doomed())])
        return None if task.cancelled() else task.result()

    async def put(self, process, chain=None, request=None, options=None):
        model, chain = self._model, chain or self.some_chain(0.5)
        cache, versions, claim = self._view(process, chain), model.new_versions(chain), model.claim(chain, process)
        buffers, options, began_s = _buffers(chain), options or self._options(), model.now_s()
        for buffer, version in zip(buffers, versions, strict=True):
            buffer[:] = version.payload()
        self._unsettled[id(versions)] = process, versions
        if request is None and not cache._engine.purges.due:  # or it waits, and may begin after the next purge
            model.settle(versions)
        try:
            if request is not None:
                stored = await request.put(buffers, **options)
            else:
                stored = await cache.put(chain.keys, buffers, tenant=chain.tenant, chained=chain.linked, **options)
        finally:
            model.settle(self._unsettled.pop(id(versions))[1])
            self._take_back(buffers, process, options, began_s)
        self._note(process, "put", chain.keys[-1], [version.number for version in versions], stored)
        if stored.reason is None:
            claim.ended = model.event()
            self._unflushed.setdefault(process, []).append(claim)
        return stored

    async def get(self, process, chain=None, request=None, options=None):
        model, chain, hit = self._model, chain or self.some_chain(0.02), None
        buffers, options, began_s = _buffers(chain), options or self._options(), model.now_s()
        try:
            if request is not None:
                hit = await request.get(buffers, **options)
            else:
                cache = self._view(process, chain)
                hit = await cache.get(chain.keys, buffers, tenant=chain.tenant, chained=chain.linked, **options)
            self._note(process, "get", chain.keys[-1], hit)
            model.require(not chain.linked or hit.each == sorted(hit.each, reverse=True), "a chain has a hole")
            return hit
        finally:
            for position, buffer in enumerate(buffers):
                model.check_buffer(chain, position, bytes(buffer), hit and hit.each[position], began_s)
            self._take_back(buffers, process, options, began_s)

    async def get_twice(self, process):
        """Name some keys more than once in a batch."""
        of = self.some_chain(0)
        positions = self._random.choices(range(len(of.keys)), k=len(of.keys) + 1)
        keys, sizes = [of.keys[at] for at in positions], [of.sizes[at] for at in positions]
        self._model.checked["repeated_keys"] += 1
        await self.get(process, Chain(of.namespace, of.tenant, keys, sizes, False))

    async def request(self, process):
        if (chain := self.some_chain(0.2)).linked:
            async with self._view(process, chain).request(chain.keys, tenant=chain.tenant) as request:
                await asyncio.sleep(self._random.choice([0, 0.0003, 0.01]))  # for its prefetch
                await self.get(process, chain, request)
                if self._random.random() < 0.2:
                    await request.preempt()
                await self.put(process, chain, request)
                request.close(done=self._random.random() < 0.1)

    async def flush(self, process):
        """It speaks for the puts that began after the flush before it had ended."""
        model, began = self._model, self._model.event()
        claims = [claim for claim in self._unflushed.pop(process, []) if claim.began > getattr(process, "told", 0)]
        try:
            flushed = await process.cache.flush()
        finally:
            process.told = model.event()
        self._note(process, "flush", flushed)
        for claim in claims:
            claim.flushed = flushed and claim.ended < began
        return flushed

    async def find(self, process):
        chain = self.some_chain(0)
        self._note(process, "find", await self._view(process, chain).find(chain.keys, tenant=chain.tenant))

    async def pause(self, process):
        await asyncio.sleep(self._random.choice([0.001, 0.05, 1.2]))

    async def purge(self, process):
        model, of = self._model, self.some_chain(0)
        cache, roots = self._view(process, of), of.names()[: 1 if of.linked else None]
        start = self._random.randrange(len(of.keys))
        firsts = of.names()[start : start + 1 if of.linked else None]
        how, covers = self._random.choice(
            [
                (
                    {"prefix": of.keys, "prefix_tenant": of.tenant, "chained": of.linked, "start": start},
                    lambda chain, at: any(name in firsts for name in chain.names()[0 if chain.linked else at : at + 1]),
                ),
                ({"tenant": of.tenant}, lambda chain, _: chain.tenant == of.tenant),
                ({"everything": True}, lambda chain, _: chain.namespace == of.namespace),
                (
                    {"prefix": of.keys, "prefix_tenant": of.tenant, "chained": of.linked},
                    lambda chain, position: chain.names()[0 if chain.linked else position] in roots,
                ),
            ]
        )
        self._note(process, "purge begins", of.namespace, how)
        purge = model.begin_purge(covers)
        try:
            await cache.purge(**how)
        except kvtier.KVTierError as error:
            if "is recorded" in str(error) and len(self._drives.weak) == 1:  # or all that have its rule may be away
                model.note_recorded(purge)
            return self._note(process, "purge failed", error)
        self._note(process, "purged")
        model.end_purge(purge)
        return model.check_erased(self._drives.image())

    def some_chain(self, odds_of_new):
        random = self._random
        if self._chains and random.random() >= odds_of_new:
            return self._chains[-1 - int(random.expovariate(0.1)) % len(self._chains)]
        chain = Chain(random.choice(NAMESPACES), random.choice(TENANTS), [], [], random.random() < 0.85)
        if self._chains and odds_of_new < 1 and (stem := self.some_chain(0)).linked and random.random() < 0.4:
            shared = random.randint(1, min(len(stem.keys), 8))
            chain = Chain(stem.namespace, stem.tenant, stem.keys[:shared], stem.sizes[:shared], True)
        for position in range(random.choice([1, 2, 3, 5, 8])):
            chain.keys.append(f"{len(self._chains)}/{position}".encode())
            chain.sizes.append(random.choice(self._sizes))
        keys = block_keys(namespace_digest(chain.namespace), tenant_digest(chain.tenant), chain.keys)
        self.names.update(zip(keys, chain.names(), strict=True))
        self._chains.append(chain)
        return chain

    def note_death(self, process):
        for owner, versions in self._unsettled.values():
            if owner is process:
                self._model.settle(versions)

    def check_returned_memory(self):
        touched = any(buffer[:] != POISON[:1] * len(buffer) for buffer in self._returned)
        self._model.require(not touched, "a caller's buffer was written to after its call had returned")
        self._returned.clear()

    def _options(self):
        return {"timeout": self._random.choice([0.0005, 0.05, 1, 1, 4, 4]), "zero_copy": self._random.random() < 0.3}

    def _take_back(self, buffers, process, options, began_s):
        """A call whose memory the drive has cannot return before the drive does, unless it says so."""
        if "do not reuse" in str(sys.exception()):
            return
        deadline_s = math.inf if options["zero_copy"] else began_s + options["timeout"] + _SLACK_S
        self._model.require(self._model.now_s() <= deadline_s, f"a call of {process.name} missed its deadline")
        for buffer in buffers:
            buffer[:] = POISON[:1] * len(buffer)
        self._returned += buffers

    def _view(self, process, chain):
        return process.cache.namespace(chain.namespace)


def _buffers(chain):
    return [mmap.mmap(-1, size_bytes) for size_bytes in chain.sizes]
