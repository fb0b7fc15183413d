"""The manual stays in step with the code."""

import ast
import json
import re
import tomllib

import click
import pytest
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.integrations.prometheus import Collector
from kvtier.tools.traces.reader import load
from tests.support import manual
from tests.support.blocks import ssd_cache
from tests.support.manual import ROOT


def page(name):
    return (ROOT / name).read_text()


def check_extras(text):
    extras = tomllib.loads(page("pyproject.toml"))["project"]["optional-dependencies"]
    named = re.findall(r"""(?:kvtier|["']\.)\[([\w,]+)\]""", text) + re.findall(r"the `(\w+)` extra", text)
    assert {name for names in named for name in names.split(",")} <= set(extras)


def check_command(words, *, whole):
    """A command in prose need not be `whole`: it may leave out arguments, or have names in their place."""
    program = words[0].removeprefix(".venv/bin/")
    if program == "kvtier":
        command, arguments = manual.subcommand(words)
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= manual.options(command), words
        if whole and "--help" not in arguments:
            command.make_context(words[0], arguments)
    elif program == "make":
        targets = re.findall(r"^([\w-]+):", page("Makefile"), re.MULTILINE)
        assert {word for word in words[1:] if "=" not in word} <= set(targets), words
    elif program == "python":
        name = words[2].replace(".", "/") if words[1] == "-m" else words[1]
        if (ROOT / name.split("/")[0]).is_dir():
            assert (ROOT / name).exists() or (ROOT / f"{name}.py").exists(), words
    elif program == "pytest":
        assert all((ROOT / word).exists() for word in words if word.startswith("tests/")), words


def check_block(block, directory):
    (file := directory / f"block.{block.language}").write_text(block.code)
    match block.language:
        case "python":
            compile(block.code, str(block), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        case "sh":
            for line in block.lines():
                for words in manual.commands(line):
                    check_command(words, whole=True)
        case "toml" | "yaml":
            kvtier.Settings.from_file(file)
        case "json" if "hash_ids" in block.code:
            assert load(str(file)).unique_blocks
        case "json":
            json.loads(block.code)
        case other:
            assert other == "text" or block.excuse, f"{block}: name its language, or `text` if it is not code"


@pytest.mark.parametrize("block", manual.blocks(), ids=str)
def test_each_block_is_code_that_kvtier_takes(block, tmp_path):
    check_block(block, tmp_path)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sh", "zstdcat a | kvtier wear - --drives 1TB"),
        ("sh", "kvtier wear - \\\n  --drive 1T"),
        ("sh", 'eval serve "$(kvtier sglang-flag kv.toml)"'),
        ("sh", "kvtier store resize kv"),
        ("sh", "make tests"),
        ("sh", "python -m benchmarks.nothing"),
        ("sh", "pytest -m slow tests/nothing.py"),
        ("toml", '[host]\ncapacity = "64"'),
        ("json", '{"hash_ids": [1]}'),
        ("python", "async with cache:"),
        ("", "kvtier doctor"),
    ],
)
def test_control_a_wrong_block_is_noticed(language, code, tmp_path):
    (block,) = manual.blocks_of("page.md", f"Some text:\n\n```{language}\n{code}\n```\n")
    with pytest.raises((AssertionError, SyntaxError, ValueError, click.UsageError, kvtier.KVTierError)):
        check_block(block, tmp_path)


@pytest.mark.parametrize("path", manual.PAGES, ids=lambda path: path.name)
def test_the_commands_extras_and_options_that_a_page_names_exist(path):
    text = path.read_text()
    assert len(re.findall(r"^ *```", text, re.MULTILINE)) == 2 * len(manual.blocks_of(path.name, text))
    check_extras(text)
    for line in manual.mentions(text):
        check_command(manual.commands(line)[0], whole=False)
    first_cells = " ".join(re.findall(r"^\| (`--.*?) \|", text, re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", first_cells)) <= manual.options(main)


def test_the_manual_names_every_option():
    named = set(re.findall(r"--[\w-]+", "".join(path.read_text() for path in manual.PAGES)))
    assert manual.options(main) - named <= {"--help", "--version"}


@pytest.mark.parametrize("group", [[], ["store"]])
def test_the_help_cuts_no_summary_short(group):
    listed = CliRunner().invoke(main, [*group, "--help"]).stdout.partition("Commands:")[2]
    assert listed and "..." not in listed


def test_the_readme_leads_to_every_page():
    assert [path.name for path in manual.PAGES if f"{path.relative_to(ROOT)}" not in page("README.md")] == ["README.md"]


def test_the_api_page_has_every_export():
    assert [name for name in kvtier.__all__ if not re.search(rf"`{name}\b", page("docs/api.md"))] == []


def test_the_commands_page_has_every_command():
    assert [name for name in main.commands if f"`kvtier {name}" not in page("docs/commands.md")] == []


def test_the_settings_page_lists_each_setting_and_no_other():
    tiers = {"hbm": {"capacity": "1MiB"}, "host": {"capacity": "1MiB"}, "ssd": {"path": "p"}}
    names = set()
    for section, value in (
        kvtier.Settings(**tiers, shared={"url": "valkey://host"}, trace={"path": "t"}).model_dump().items()
    ):
        names |= {f"{section}.{name}" for name in value} if isinstance(value, dict) else {section}
    first_cells = re.findall(r"^\| (`.*?) \|", page("docs/settings.md"), re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", " ".join(first_cells))) == names


def test_the_api_page_has_every_reason():
    assert [reason for reason in kvtier.Reason if f"`{reason}`" not in page("docs/api.md")] == []


@pytest.mark.parametrize("name", ["docs/metrics.md", "docs/operations.md"])
async def test_a_page_names_real_metrics(name, store):
    async with ssd_cache(store) as cache:
        real = {family.name.removeprefix("kvtier_") for family in Collector(cache).collect()}
    named = re.findall(r"`(?:kvtier_)?(\w+_(?:total|bytes|seconds|level))\b", page(name))
    assert named and {metric.removesuffix("_total") for metric in named} <= real


def test_the_guarantees_page_names_real_tests():
    real = set(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))))
    named = set(re.findall(r"`(test_\w+)`", page("docs/guarantees.md")))
    assert named and named <= real


def test_every_link_leads_somewhere():
    for path in manual.PAGES:
        for target, heading in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), (path.name, target)
            if heading:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
