"""Runs a plan's suites in shuffled rounds, in whichever environment it is started: `measure PLAN_JSON RESULTS_FILE`."""

import asyncio
import gc
import json
import os
import random
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import harness, machine
from benchmarks.contenders.base import remove_all
from benchmarks.plan import ROUNDS, Figures, Plan

TRIAL_TIMEOUT_S = 900

Results = dict[str, Any]
"""`suites[suite]["cases"][case][contender]` has the figures of each round, or None where the contender failed."""


def measure(plan: Plan, save: Callable[[Results], object]) -> None:
    """Save after each round, so that a run which is cut short leaves what it had."""
    # Paths stay out, since results are made to be published.
    asked = asdict(plan) | {"parent": None, "trace": plan.trace and Path(plan.trace).name}
    results = {**machine.describe(plan), "plan": asked, "complete": False, "failures": [], "suites": {}}
    order = random.Random(0)
    for name in plan.suites:
        suite, began_s = import_module(f"benchmarks.suites.{name}"), time.monotonic()
        record = results["suites"][name] = {"method": suite.__doc__.strip(), "cases": {}}
        cases = [case for case in suite.cases(plan) if plan.wants_case(case.name)]
        gc.collect()
        gc.freeze()  # what has been imported is large, and a full collection of it would land in somebody's timing
        rounds = plan.rounds or ROUNDS[name]
        for number in range(1, rounds + 1):
            for case in cases:
                names = list(filter(plan.wants_contender, case.contenders))
                runs = record["cases"].setdefault(case.name, {contender: [] for contender in names})
                for contender in order.sample(names, len(names)):
                    try:
                        runs[contender].append(_trial(case.contenders[contender], plan.parent))
                    except Exception as error:
                        runs[contender].append(None)
                        where = f"{contender} in {name}, {case.name}, round {number}"
                        results["failures"].append(f"{where}: {_cause(error)}")
                        print(f"FAILED: {where}\n{traceback.format_exc()}", file=sys.stderr)
            record["seconds"] = time.monotonic() - began_s
            print(f"{name}: round {number} of {rounds}, {record['seconds']:.0f} s", file=sys.stderr)
            save(results)
    save(results | {"complete": True})


def _cause(error: Exception) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, ExceptionGroup) else f"{type(error).__name__}: {error}"


def _trial(run: Callable[[Path], Awaitable[Figures]], parent: str) -> Figures:
    gc.collect()
    with harness.scratch(parent) as directory:
        try:
            return harness.run(asyncio.wait_for(run(directory), TRIAL_TIMEOUT_S))
        finally:
            remove_all(os.path.join(folder, file) for folder, _, files in os.walk(directory) for file in files)


if __name__ == "__main__":
    measure(
        Plan(**json.loads(sys.argv[1])), lambda results: Path(sys.argv[2]).write_text(json.dumps(results, indent=1))
    )
