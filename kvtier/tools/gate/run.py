"""A whole run: every check of the input first, then the gates in order, saved as they end."""

import asyncio
import signal
from contextlib import AsyncExitStack
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tools.gate import drive, load, preflight, report, state, verdict
from kvtier.tools.gate.client import OpenAIClient
from kvtier.tools.gate.config import GatePlan
from kvtier.tools.gate.load import Say
from kvtier.tools.gate.prompts import Prompts
from kvtier.tools.gate.results import PLANNED_WINDOWS, GateRun, Side, Sizing, Soak
from kvtier.tools.gate.soak import Soaker


def run_gates(plan: GatePlan, say: Say) -> GateRun:
    """Run on the main thread. SIGINT and SIGTERM end the run early, with what it has."""

    async def main() -> GateRun:
        task, loop = asyncio.create_task(conduct(plan, say)), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
        return await task

    return asyncio.run(main())


async def conduct(plan: GatePlan, say: Say) -> GateRun:
    """A cancel returns the run so far, once there is something to keep."""
    with state.claimed(plan.out):
        conductor = _Conductor(plan, say)
        async with AsyncExitStack() as stack:
            await conductor.prepare(stack)
            try:
                await conductor.measure()
            except asyncio.CancelledError:
                conductor.run.interrupted = True
        conductor.publish()
        return conductor.run


class _Conductor:
    def __init__(self, plan: GatePlan, say: Say) -> None:
        self._plan, self._say, self._skipped = plan, say, state.skipped_gates(plan)
        self.run = state.first_state(plan)
        self._store: Path | None = None
        self._clients: dict[str, OpenAIClient] = {}
        self._sides: dict[str, Side] = {}
        """The servers that take part in this run, as they were just found."""

    async def prepare(self, stack: AsyncExitStack) -> None:
        plan, run = self._plan, self.run
        if plan.save_baseline:
            state.check_replaceable(plan.save_baseline)
        if plan.store and "G1" not in self._skipped:
            self._store = drive.locate(plan.store)
        urls = {"baseline": plan.baseline_url if self._needs_load() else None}
        if self._needs_load() or self._needs_soak():
            urls["candidate"] = plan.candidate_url
        for name, url in urls.items():
            if url is not None:
                client = self._clients[name] = OpenAIClient(url, plan.api_key, plan.workload.timeout_s)
                stack.push_async_callback(client.close)
                self._say(f"Checking the {name} at {client.url}")
                self._sides[name] = await preflight.meet(client, plan.model, run)
        for name, side in self._sides.items():
            if (earlier := run.sides.get(name, side)).model != side.model:
                raise KVTierError(f"Cannot resume: the {name}'s model was {earlier.model!r}, not {side.model!r}.")
        run.baseline = run.baseline or self._sides.get("baseline")
        run.candidate = run.candidate or self._sides.get("candidate")
        if run.baseline and "candidate" in self._sides:
            preflight.check_alike(run.baseline, self._sides["candidate"], run)
        for client in self._clients.values():
            await preflight.try_longest(client, self._prompts(), plan.workload)

    async def measure(self) -> None:
        plan, run = self._plan, self.run
        if self._store and (run.drive is None or run.drive.path != str(self._store)):
            self._say(f"Measuring the drive at {self._store}")
            run.drive = await drive.measure(self._store, plan.drive_sample_bytes)
            await self._save()
        if self._needs_load():
            await self._load()
        if self._needs_soak():
            self.publish()  # three days are long to wait for the other gates
            self._say(", ".join(f"{name}: {gate.status}" for name, gate in run.gates.items() if name != "G4"))
            await self._soak()

    def publish(self) -> None:
        run, plan = self.run, self._plan
        verdict.judge(run, self._skipped)
        state.write(plan.out / state.STATE, run.model_dump_json())
        state.write(plan.out / state.RESULT, state.result_text(run))
        if plan.save_baseline and run.gates["G2"].status == "pass":
            state.write(plan.save_baseline, state.result_text(run))
        state.write(plan.out / state.REPORT, report.render(run))

    async def _load(self) -> None:
        """Rounds from before a resume are dropped, as the servers' caches have moved on. Their failures are not."""
        contenders = []
        for name, client in self._clients.items():
            (side := self.run.sides[name]).rounds = []
            contenders.append(load.Contender(name, client, self._prompts(), side))
        await load.measure(contenders, self._plan.workload, self._plan.limits.max_errors, self._say)

    async def _soak(self) -> None:
        plan, run = self._plan, self.run
        if run.soak is None:
            run.soak = Soak(
                planned_s=plan.soak_s,
                concurrency=plan.soak_concurrency,
                logprob_tolerance=plan.logprob_tolerance,
                window_s=plan.soak_s / PLANNED_WINDOWS,
            )
        else:
            run.soak.resumes += 1
        prompts = Prompts(run.seed, run.sides["candidate"].sizing or Sizing())
        await Soaker(run.soak, self._clients["candidate"], prompts, plan.workload).run(self._save, self._say)

    async def _save(self) -> None:
        path = self._plan.out / state.STATE
        try:
            await wait_uninterrupted(
                asyncio.ensure_future(asyncio.to_thread(state.write, path, self.run.model_dump_json()))
            )
        except KVTierError as error:  # a disk that is full for a while should not end days of work
            self._say(str(error))

    def _prompts(self) -> Prompts:
        """Both sides are sized alike, by the first that counts tokens."""
        return Prompts(self.run.seed, next((side.sizing for side in self.run.sides.values() if side.sizing), Sizing()))

    def _needs_load(self) -> bool:
        """Once a soak has begun, what came before it stands, finished or not."""
        run, plan = self.run, self._plan
        if "G2" in self._skipped or run.soak is not None:
            return False
        sides = [run.baseline, run.candidate] if plan.candidate_url else [run.baseline]
        return not all(side and side.is_complete(plan.workload) for side in sides)

    def _needs_soak(self) -> bool:
        soak = self.run.soak
        return "G4" not in self._skipped and (soak is None or soak.elapsed_s < soak.planned_s)
