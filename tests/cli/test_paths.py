"""The command line reads paths and variables as the settings do."""

import os

import pytest
from click.testing import CliRunner

from kvtier.cli import main

COMMANDS = [
    ["store", "init", "--capacity=1MiB"],
    ["simulate", "generated:short", "--requests=1", "--report"],
    ["plan", "generated:short", "--requests=1", "--out"],
    ["plan", "generated:short", "--requests=1", "--ssd-path"],
    ["gate", "--store"],
]


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0] + words[-1])
def test_a_path_that_would_lead_elsewhere_makes_nothing(command):
    for path, cause in ("${UNSET}/kv", "UNSET"), ("a,b", "list"), ("s3://bucket", "this machine"), ("", "must name"):
        ran = CliRunner().invoke(main, [*command, path])
        assert ran.exit_code == 2 and cause in ran.output and not os.listdir()


def test_a_store_is_made_where_its_uri_points(tmp_path):
    assert CliRunner().invoke(main, [*COMMANDS[0], f"file://{tmp_path}/kv"]).exit_code == 0
    assert os.listdir() == ["kv"]


@pytest.mark.parametrize("variable", ["KVTIER_SSD_KEY", "KVTIER_SSD_KEY_FILE", "KVTIER_SSD__KEY_FILE"])
def test_a_blank_key_variable_makes_no_store_without_encryption(monkeypatch, variable):
    monkeypatch.setenv(variable, "")
    ran = CliRunner().invoke(main, [*COMMANDS[0], "kv"])
    assert ran.exit_code == 1 and variable in ran.output and not os.listdir()
