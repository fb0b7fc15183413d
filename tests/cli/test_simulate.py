import json

import pytest
from click.testing import CliRunner

from kvtier.cli import main

SMALL = "generated:document-qa", "--requests=200"


def simulate(*arguments):
    return CliRunner().invoke(main, ["simulate", *map(str, arguments)])


def test_one_policy_and_size_gives_the_token_hit_rate(tmp_path):
    requests = [(1024, [1, 2]), (1200, [1, 2, 3]), (512, [4]), (1024, [1, 2])]
    lines = [{"timestamp": 0, "input_length": tokens, "output_length": 1, "hash_ids": ids} for tokens, ids in requests]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for capacity, hit_tokens in ((2, 1536), (3, 2048)):
        result = json.loads(simulate(path, "--policy=LRU", "--capacity-blocks", capacity, "--json").stdout)
        assert result["token_hit_rate"] == hit_tokens / 3760


def test_all_policies_are_compared_and_plotted(tmp_path):
    result = simulate(*SMALL, "--capacity-blocks=100", "--capacity-blocks=300", "--report", tmp_path / "out.html")
    assert [line.split()[0] for line in result.stdout.splitlines()[3:]] == [
        "Blocks",
        "lru",
        "dbl",
        "auto",
        "arc",
        "learned",
        "optimum",
    ]
    page = (tmp_path / "out.html").read_text()
    assert page.count("<img") == 3 and "split of 300 blocks" in page


def test_arcs_split_fills_the_tier_and_moves():
    (run,) = json.loads(simulate(*SMALL, "--policy=arc", "--capacity-blocks=300", "--json").stdout)["runs"]
    assert run["arc_split"][-1]["t1"] + run["arc_split"][-1]["t2"] == 300
    assert len({split["t1_target"] for split in run["arc_split"]}) > 5


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--policy=fifo", "'learned'"), ("--capacity-blocks=0", "range"), ("--report=/no/such/x.html", "no directory")],
)
def test_a_bad_option_is_named(option, cause):
    result = simulate(*SMALL, option)
    assert result.exit_code == 2 and cause in result.stderr
