"""One seed's run: rounds of calls under faults, each ended by a kill, a power cut or a close, and then audited."""

import asyncio
import logging
import math
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest

import kvtier
from kvtier.engine.calls.short import ShortGets
from kvtier.policy import striping
from kvtier.tiers.ssd.sharing import rule_store
from tests.support.blocks import KIB, MIB, held_resources, tier
from tests.support.errors import Injected
from tests.trust.simulation.clients import NAMESPACES, Clients
from tests.trust.simulation.drive import LOUD, SILENT
from tests.trust.simulation.drives import Drives
from tests.trust.simulation.excuses import Excuses
from tests.trust.simulation.machine import PROCESS, Machine, Process
from tests.trust.simulation.model import POISON, Model
from tests.trust.simulation.pool import HostPool

_TIMEOUT_S = 600
_CALM = {"timeout": 30, "zero_copy": False}


class Result(NamedTuple):
    problems: list
    story: list
    counts: Counter
    cancelled_at: Counter


def simulate(seed, plant=lambda monkeypatch: None):
    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        plant(monkeypatch)
        world = World(monkeypatch, Random(seed), Path(directory))
        world.machine.run(world.run())
    return world.result


class World:
    def __init__(self, monkeypatch, random, directory):
        self.random, self.story, self.counts, self.result = random, [], Counter(), None
        self._directory = directory
        self.settings, self.everyone, self.alive = _settings(random, directory), [], []
        self.machine = machine = Machine(monkeypatch, random)
        ssd = self.settings["ssd"]
        self.model = Model(lambda: machine.now_s, ssd["ttl"] or math.inf, ssd["key_file"] is not None)
        self.drives = Drives(monkeypatch, random, ssd, self._on_fault, self._on_write)
        if len(ssd["path"]) > 1:
            self.counts["several_drives"] += 1
            self.drives.make_unequal_stores()
            monkeypatch.setattr(striping, "_MIN_STRIPE_BYTES", random.choice([4 * KIB, 4 * KIB, 256 * KIB]))
        self.pool = HostPool(monkeypatch, directory / "pool")
        self.counts["host_pool"] += "path" in (self.settings["host"] or {})
        self.clients = Clients(machine, self.drives, self.model, random, self.note)
        self.faults = [fault for fault in LOUD if random.random() < 0.35]
        self.faults += random.sample(SILENT, random.choice([0, 0, 0, 1, 4]))
        if random.random() < 0.3:  # so few that processes fall behind, and have to catch up by the store's records
            few = random.choice([1, 2, 5])
            monkeypatch.setattr(rule_store, "max_rules", lambda version: few)
            monkeypatch.setattr(rule_store, "_READERS_TIMEOUT_S", random.choice([0, 3]))
        if random.random() < 0.5:  # all its gets are short, and would seldom run in batches otherwise
            monkeypatch.setattr(ShortGets, "plan", lambda *_: None)
        self.excuses = Excuses(monkeypatch, self.model, self.clients.names)
        logger, handler = logging.getLogger("kvtier"), logging.Handler()
        handler.emit = self._on_log
        monkeypatch.setattr(logger, "handlers", [handler])
        monkeypatch.setattr(logger, "propagate", False)

    def note(self, process, *words):
        line = " ".join(map(str, [f"{self.machine.now_s:.6f}", process.name if process else "-", *words]))
        self.story.append(line.replace(f"{self._directory}/", ""))

    async def run(self):
        self.note(None, self.settings)
        self.machine.start(lambda problem: self.model.require(False, problem))
        try:
            async with asyncio.timeout(10 * _TIMEOUT_S):
                with suppress(_Ruined):
                    for _ in range(self.random.choice([1, 2, 2, 3])):
                        await self._round()
                        if self.model.problems:
                            break
                    else:
                        await self._check_recovery()
        except TimeoutError:
            self.model.require(False, "the run hangs")
        finally:
            self.counts.update(self.drives.faults + self.model.checked)
            self.result = Result(self.model.problems[:], self.story[:], self.counts, self.machine.cancelled_at)
            await self._clear_up()

    async def _round(self):
        random, loop, ssd = self.random, asyncio.get_running_loop(), self.settings["ssd"]
        may_unmount = len(ssd["path"]) > 1 or not ssd["required"]
        # The first open of a store that is required makes every missing directory.
        if may_unmount and (self.everyone or not ssd["required"]) and random.random() < 0.35:
            self._unmount()
        while len(self.alive) < random.choice([1, 1, 2, 3]):
            await self._open()
        await self._let_time_pass()
        if random.random() < 0.15:
            self.counts["removed_board"] += 1
            loop.call_later(random.choice([0, 0.002, 0.05]), self._remove_board)
        changes = [self._unmount] * (may_unmount and random.random() < 0.15) + [self._mount] * (random.random() < 0.4)
        timers = [loop.call_later(random.choice([0.002, 0.02, 0.3, 2]), change) for change in changes]
        odds = {fault: random.choice([0.002, 0.01, 0.05, 0.6]) for fault in self.faults if random.random() < 0.6}
        self.note(None, "faults", self.drives.strike(odds))
        calls = random.choice([3, 3, 6, 6, 12, 25])
        work = {p.spawn(self.clients.work(p, calls)): p for p in self.alive for _ in range(random.randint(1, 3))}
        if random.random() < 0.3:
            late = self._new_process()
            work[late.spawn(self._join_late(late, calls))] = late

        end, commands = loop.create_future(), iter(range(int(random.expovariate(1 / 150))))
        for drive in self.drives:
            drive.on_command = lambda: next(commands, None) is None and not end.done() and end.set_result(None)
        everything = asyncio.ensure_future(asyncio.wait(work))
        await asyncio.wait([end, everything], timeout=_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        everything.cancel()
        await self._end(random.choice(["power_cut", "power_cut", "kill", "close", None]))
        if survivors := [task for task, process in work.items() if not process.dead]:
            self.model.require(not (await asyncio.wait(survivors, timeout=_TIMEOUT_S))[1], "a caller hangs")
        for task, process in work.items():
            if task.done() and not (process not in self.alive and isinstance(task.exception(), kvtier.KVTierError)):
                task.result()
        for timer in timers:
            timer.cancel()
        self.drives.heal()
        self.clients.clear_trap()
        if random.random() < 0.5:
            self._mount()
        await self._audit()

    async def _end(self, how):
        victims = self.alive[:] if how == "power_cut" else self.random.sample(self.alive, bool(how))
        self.note(None, "ending", how, [process.name for process in victims])
        self.counts[how] += bool(how)
        for process in victims:
            self.alive.remove(process)
            self._count(process)
            if how == "close":
                await process.spawn(self.clients.maybe_cancelled(process, process.cache.close()))
                await process.spawn(process.cache.close())
            else:
                process.dead = True
                self.clients.note_death(process)
                self.pool.note_kill(process)
        for process in self.everyone if how == "power_cut" else victims if how == "kill" else ():
            for opened in process.drives:
                opened.die(powered=how == "kill")
        if how == "power_cut":
            self.excuses.before_power_cut()
            for drive in self.drives:
                drive.cut_power()
            self.pool.cut_power()
            self.machine.reboot()

    async def _audit(self):
        """A new process must find all that was flushed, and nothing that was purged or has expired."""
        await asyncio.sleep(9 if {"hang", "stall"} & set(self.faults) else 0.01)
        self.model.check_erased(self.drives.image())
        self.clients.check_returned_memory()
        auditor = await self._open(host=None, hbm=None)
        away = self.excuses.written_to[self.drives.each.get(self.drives.away)]
        for claim in self.model.owed():
            hit = await auditor.spawn(self.clients.get(auditor, claim.chain, options=_CALM))
            self.model.check_kept(claim, hit.each, away)
        for _ in range(4):
            await auditor.spawn(self.clients.get(auditor, options=_CALM))
        self.alive.remove(auditor)
        await auditor.spawn(auditor.cache.close())
        if self.counts["host_pool"]:
            auditor = await self._open(host=self.settings["host"])
            for _ in range(6):
                hit = await auditor.spawn(self.clients.get(auditor, options=_CALM))
                self.counts["pool_hits_after_open"] += hit.by_tier.get("host", 0)
            self.alive.remove(auditor)
            await auditor.spawn(auditor.cache.close())

    async def _check_recovery(self):
        """Once the faults are over, nothing stays held, every drive is back, and what has expired is erased."""
        self._mount()
        if not (self.alive and self.model.honest) and any(own.store is None for own in _members(await self._open())):
            self._give_up("a drive does not open")
        process, model = self.alive[0], self.model
        await asyncio.sleep(2)
        while not self._in_service():
            await asyncio.sleep(1)
        for survivor in self.alive:
            for _ in range(10):  # an eraser may be at work
                if held := held_resources(survivor.cache):
                    await asyncio.sleep(0.13)
            model.require(not held, f"{survivor.name} still holds {held}")
            self._count(survivor)
        await process.spawn(self.clients.flush(process))
        chain = self.clients.some_chain(1)
        del chain.keys[1:], chain.sizes[1:]
        stored = await process.spawn(self.clients.put(process, chain, options=_CALM))
        flushed = await process.spawn(self.clients.flush(process))
        model.require(flushed or stored.reason or not model.honest, "a sound drive does not take a block")
        if model.ttl_s < math.inf:
            await asyncio.sleep(model.ttl_s + 12)  # an erasure that failed is tried again after ten seconds
            model.check_erased(self.drives.image(), model.ttl_s + 2 * max(model.ttl_s / 10, 1) + 1)

    async def _let_time_pass(self):
        if self.model.ttl_s < math.inf:
            if self.random.random() < 0.3 and self._in_service():
                step_s = self.random.choice([-1000, -5, 5])
                self.note(None, "the clock steps by", step_s)
                self.machine.wall_offset_s += step_s
                self.counts["clock_step"] += 1
                await asyncio.sleep(12)
                self.model.excuse_all()
            await asyncio.sleep(self.random.choice([0, 0, 0.5, 0.99]) * self.model.ttl_s)

    def _new_process(self, **changes):
        process = Process(f"p{len(self.everyone)}")
        ssd = self.settings["ssd"]
        changes["ssd"] = ssd | {"path": self.random.sample(ssd["path"], len(ssd["path"]))}
        if self.counts["host_pool"] and self.random.random() < 0.2:  # its purges reach the pool only through the store
            changes.setdefault("host", None)
        process.cache = kvtier.BlockCache(NAMESPACES[0], kvtier.Settings(**self.settings | changes))
        self.everyone.append(process)
        self.alive.append(process)
        return process

    async def _open(self, **changes):
        process = self._new_process(**changes)
        try:
            await process.spawn(process.cache.open())
        except kvtier.KVTierError as error:
            self._give_up(f"the store does not open: {error}")
        self.note(process, "opened")
        return process

    def _give_up(self, problem):
        self.model.require(not self.model.honest, problem)
        self.counts["ruined"] += 1
        raise _Ruined

    async def _join_late(self, process, calls):
        with suppress(kvtier.KVTierError):
            await self.clients.maybe_cancelled(process, process.cache.open())
        if process.cache._engine.is_open:
            await self.clients.work(process, calls)
        elif process in self.alive:
            self.alive.remove(process)
            await process.cache.close()

    async def _clear_up(self):
        for drive in self.drives:
            drive.plugged, drive.odds, drive.on_command = False, {}, lambda: None
        self.machine.thaw(self.everyone)
        await asyncio.gather(*(p.spawn(p.cache.close()) for p in self.everyone), return_exceptions=True)
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        await asyncio.sleep(20)  # for the last commands
        for drive in self.drives:
            drive.close()
        self.pool.close()

    def _unmount(self):
        if self.drives.away is None:
            self.drives.unmount()
            self.note(None, "unmounted", self.drives.away)
            self.counts["unmounted"] += 1

    def _mount(self):
        if self.drives.away is not None:
            self.note(None, "mounted", self.drives.away)
            self.drives.mount()

    def _remove_board(self):
        self.note(None, "the board is removed from", path := self.random.choice(self.settings["ssd"]["path"]))
        for board in path.glob("*.board"):
            board.unlink()

    def _in_service(self):
        return all(member.is_ready for process in self.alive for member in _members(process))

    def _count(self, process):
        if process.cache._engine.is_open:
            ssd = tier(process.cache, "ssd")
            self.counts.update(outages=ssd["outages"], rewritten_bytes=ssd["rewritten_bytes"])

    def _on_fault(self, drive, fault):
        self.note(None, drive.name, fault)
        self.model.honest &= fault not in SILENT
        self.model.readable &= fault != "read_eio"

    def _on_write(self, data):
        self.model.require(not data.startswith(POISON), "the drive read a caller's buffer after its call had returned")

    def _on_log(self, record):
        self.note(PROCESS.get(), record.getMessage())
        is_injected = record.exc_info is not None and record.exc_info[0] is Injected
        self.model.require(record.levelno < logging.ERROR or is_injected, logging.Formatter().format(record))


class _Ruined(Exception):
    """Silent faults have destroyed both superblocks, or both copies of the purge rules."""


def _members(process):
    return process.cache._engine.tiers.all[-1].members


def _settings(random, directory):
    """Choose the settings that all of a seed's processes share. Their files lie under `directory`."""
    return {
        "ssd": _ssd_settings(random, directory),
        "host": _host_settings(random, directory),
        "eviction": random.choice(["arc", "arc", "auto", "lru", "learned"]),
        "compression": random.choice(["off", "off", "on"]),
        "transfer": {"timeout": 2, "when_busy": random.choice(["wait", "wait", "drop"])},
        "quota": {"tenant_share": random.choice([1, 1, 1, 0.4])},
    }


def _host_settings(random, directory):
    host = random.choice([None, {"capacity": 128 * KIB}, {"capacity": MIB}, {"capacity": MIB, "ttl": 2}])
    return host | {"path": directory / "pool"} if host and random.random() < 0.45 else host


def _ssd_settings(random, directory):
    mounts = [directory / name for name in random.choice(["a", "a", "a", "ab", "abc"])]
    for mount in mounts:
        mount.mkdir()
    (key_file := directory / "key").write_bytes(random.randbytes(32))
    key_file.chmod(0o600)
    return {
        "path": [mount / "kv" for mount in mounts],
        "capacity": random.choices([MIB, 2 * MIB, 16 * MIB], [16, 3, 1])[0] * len(mounts),
        "required": random.random() < 0.8,
        "ttl": random.choice([None, None, None, None, None, 3, 3, 10]),
        "erase": random.choice(["deallocate", "overwrite"]),
        "placement": random.choice(["phase", "lifetime", "none"]),
        "key_file": key_file if random.random() < 0.2 else None,
        "write_budget_per_day": random.choice([None, None, None, 1 << 40]),
    }
