"""Runs the gates.

All input and both servers are checked before anything is measured. The gates then run in order. The state is saved
along the way, so that an interrupted run can be resumed.
"""

import asyncio
import signal
from contextlib import AsyncExitStack
from pathlib import Path

from kvtier.errors import KVTierError
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tools.gate import drive, load, preflight, report, state, verdict
from kvtier.tools.gate.client import OpenAIClient
from kvtier.tools.gate.config import GateConfig
from kvtier.tools.gate.load import Log
from kvtier.tools.gate.prompts import Prompts
from kvtier.tools.gate.results import PLANNED_WINDOWS, GateRun, Side, SoakState, TokenSizing
from kvtier.tools.gate.soak import SoakRunner
from kvtier.tools.reports.directory import output_directory


async def run_gates(config: GateConfig, log: Log) -> GateRun:
    """Run all gates that have their inputs, and write the results. Call this on the main thread.

    SIGINT and SIGTERM cancel the run. Once measuring has begun, it then returns the results so far.
    """
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with output_directory(config.out), state.locked(config.out):
        runner = _GateRunner(config, log)
        async with AsyncExitStack() as stack:
            await runner.prepare(stack)
            try:
                await runner.measure()
            except asyncio.CancelledError:
                runner.run.interrupted = True
        runner.write_results()
        return runner.run


class _GateRunner:
    """The steps of one run, which skip whatever a resumed run has finished already."""

    def __init__(self, config: GateConfig, log: Log) -> None:
        self._config, self._log, self._skipped = config, log, state.skipped_gates(config)
        self.run = state.initial_run(config)
        self._store: Path | None = None
        self._clients: dict[str, OpenAIClient] = {}
        self._sides: dict[str, Side] = {}
        """The servers that take part in this run, as the preflight check has just found them."""

    async def prepare(self, stack: AsyncExitStack) -> None:
        """Check the inputs, and connect to the servers that are still needed."""
        config, run = self._config, self.run
        if config.save_baseline:
            state.check_replaceable(config.save_baseline)
        if config.store and "G1" not in self._skipped:
            self._store = drive.locate(config.store)
        urls = {"baseline": config.baseline_url if self._needs_load() else None}
        if self._needs_load() or self._needs_soak():
            urls["candidate"] = config.candidate_url
        for name, url in urls.items():
            if url is not None:
                client = self._clients[name] = OpenAIClient(url, config.api_key, config.workload.timeout_s)
                stack.push_async_callback(client.close)
                self._log(f"Checking the {name} at {client.url}")
                self._sides[name] = await preflight.probe(client, config.model, run)
        for name, side in self._sides.items():
            if (earlier := run.sides.get(name, side)).model != side.model:
                raise KVTierError(f"Cannot resume: the {name}'s model was {earlier.model!r}, not {side.model!r}.")
        run.baseline = run.baseline or self._sides.get("baseline")
        run.candidate = run.candidate or self._sides.get("candidate")
        if run.baseline and "candidate" in self._sides:
            preflight.check_comparable(run.baseline, self._sides["candidate"], run)
        for client in self._clients.values():
            await preflight.try_longest(client, self._prompts(), config.workload)

    async def measure(self) -> None:
        config, run = self._config, self.run
        if self._store and (run.drive is None or run.drive.path != str(self._store)):
            self._log(f"Measuring the drive at {self._store}")
            run.drive = await drive.measure(self._store, config.drive_sample_bytes)
            await self._save()
        if self._needs_load():
            await self._load()
        if self._needs_soak():
            self.write_results()  # the other gates' results should not wait days for the soak
            self._log(", ".join(f"{name}: {gate.status}" for name, gate in run.gates.items() if name != "G4"))
            await self._soak()

    def write_results(self) -> None:
        """Judge what has been measured so far, and write all of the run's files."""
        run, config = self.run, self._config
        verdict.judge(run, self._skipped)
        state.write(config.out / state.STATE, run.model_dump_json())
        state.write(config.out / state.RESULT, state.result_text(run))
        if config.save_baseline and run.gates["G2"].status == "pass":
            state.write(config.save_baseline, state.result_text(run))
        state.write(config.out / state.REPORT, report.render(run))

    async def _load(self) -> None:
        """Run G2 and G3.

        Rounds from before a resume are dropped, since the servers' caches have changed. Their failures still count.
        """
        targets = []
        for name, client in self._clients.items():
            (side := self.run.sides[name]).rounds = []
            targets.append(load.LoadTarget(name, client, self._prompts(), side))
        await load.measure(targets, self._config.workload, self._config.limits.max_errors, self._log)

    async def _soak(self) -> None:
        config, run = self._config, self.run
        if run.soak is None:
            run.soak = SoakState(
                planned_s=config.soak_s,
                concurrency=config.soak_concurrency,
                logprob_tolerance=config.logprob_tolerance,
                window_s=config.soak_s / PLANNED_WINDOWS,
            )
        else:
            run.soak.resumes += 1
        prompts = Prompts(run.seed, run.sides["candidate"].sizing or TokenSizing())
        await SoakRunner(run.soak, self._clients["candidate"], prompts, config.workload).run(self._save, self._log)

    async def _save(self) -> None:
        path = self._config.out / state.STATE
        try:
            write = asyncio.to_thread(state.write, path, self.run.model_dump_json())
            await wait_uninterrupted(asyncio.ensure_future(write))
        except KVTierError as error:  # a disk that is full for a while should not end days of work
            self._log(str(error))

    def _prompts(self) -> Prompts:
        """Return prompts with a new tag. Both sides size theirs by the first server that reports token counts."""
        return Prompts(
            self.run.seed, next((side.sizing for side in self.run.sides.values() if side.sizing), TokenSizing())
        )

    def _needs_load(self) -> bool:
        """Whether G2 and G3 have rounds to run. They are never rerun once a soak has begun, even if unfinished."""
        run, config = self.run, self._config
        if "G2" in self._skipped or run.soak is not None:
            return False
        sides = [run.baseline, run.candidate] if config.candidate_url else [run.baseline]
        return not all(side and side.is_complete(config.workload) for side in sides)

    def _needs_soak(self) -> bool:
        soak = self.run.soak
        return "G4" not in self._skipped and (soak is None or soak.elapsed_s < soak.planned_s)
