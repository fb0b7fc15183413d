"""The manual stays in step with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvtier
from kvtier.integrations.prometheus import Collector
from tests.support.blocks import ssd_cache

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text()


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_says(tmp_path):
    code = re.search(r"```python\n(.*?)```", page("README.md"), re.DOTALL)[1]
    runs = [subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) for _ in range(2)]
    assert runs == ["1024 {'host': 1024}\n", "1024 {'ssd': 1024}\n"]


def test_the_settings_page_lists_each_setting_and_no_other():
    tiers = {"hbm": {"capacity": "1MiB"}, "host": {"capacity": "1MiB"}, "ssd": {"path": "p"}}
    names = set()
    for section, value in kvtier.Settings(**tiers, trace={"path": "t"}).model_dump().items():
        names |= {f"{section}.{name}" for name in value} if isinstance(value, dict) else {section}
    first_cells = re.findall(r"^\| (`.*?) \|", page("docs/settings.md"), re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", " ".join(first_cells))) == names


def test_the_api_page_has_every_reason():
    assert [reason for reason in kvtier.Reason if f"`{reason}`" not in page("docs/api.md")] == []


async def test_the_operations_page_names_real_metrics(store):
    async with ssd_cache(store) as cache:
        real = {family.name.removeprefix("kvtier_") for family in Collector(cache).collect()}
    named = re.findall(r"`(?:kvtier_)?(\w+_(?:total|bytes|seconds|level))\b", page("docs/operations.md"))
    assert named and {name.removesuffix("_total") for name in named} <= real


def test_every_link_leads_somewhere():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, heading in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), (path.name, target)
            if heading:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
