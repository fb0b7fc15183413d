import subprocess
import sys

import pytest

from tests.trust.simulation.bugs import SYMPTOMS
from tests.trust.simulation.drive import LOUD, SILENT
from tests.trust.simulation.world import simulate


def test_a_few_seeds_keep_every_promise():
    assert [problem for seed in range(4) for problem in simulate(seed).problems] == []


@pytest.mark.slow
def test_many_seeds_meet_every_fault_and_keep_every_promise():
    results = {seed: simulate(seed) for seed in range(4, 150)}
    assert {seed: result.problems for seed, result in results.items() if result.problems} == {}
    met = {name for result in results.values() for name, count in result.counts.items() if count}
    assert met >= {*LOUD, *SILENT, "power_cut", "kill", "clock_step", "outages", "rewritten_bytes", "flushed_blocks"}
    assert met >= {"exceptions", "repeated_keys", "removed_board", "several_drives", "unmounted", "unerased_purges"}
    assert met >= {"host_pool", "pool_hits_after_open"}


@pytest.mark.slow
@pytest.mark.parametrize("bug", SYMPTOMS, ids=lambda bug: bug.__name__)
def test_a_planted_bug_is_caught(bug):
    assert any(SYMPTOMS[bug] in problem for seed in range(300) for problem in simulate(seed, bug).problems)


@pytest.mark.slow
def test_a_failure_replays_from_its_seed_in_another_process():
    bug = next(iter(SYMPTOMS))
    seed, result = next((seed, result) for seed in range(300) if (result := simulate(seed, bug)).problems)
    command = [sys.executable, "-m", "tests.trust.simulation", "--seed", str(seed), "--bug", bug.__name__]
    replay = subprocess.run(command, capture_output=True, text=True)
    assert replay.returncode == 1
    assert replay.stdout.startswith("\n".join([*result.story, f"seed {seed}: {result.problems[0]}"]))
