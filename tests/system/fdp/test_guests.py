"""Boots the guests, and runs tests/system/guest and the conformance suite in them. ARGS=-rA shows their consoles."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.system.fdp import machine, parts

pytestmark = [pytest.mark.fdp, pytest.mark.timeout(3600)]

# Each guest's kernel, and the tests of each of its boots, which follow one another on the same drives.
# The first two take about as long as each other, and start first. Only `make fdp-all` boots the last.
GUESTS = {
    "newest": ("newest", ["placement units passthru faults devices upkeep"]),
    "reboot": ("newest", ["conformance host_pool before_reboot", "after_reboot"]),
    "6.1": ("6.1", ["passthru placement"]),
    "6.12": ("6.12", ["placement passthru faults before_reboot", "after_reboot"]),
}

# Emulation is slow to import, so only the plugins that are needed are loaded.
_PYTEST = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "-m", "guest", "--color=no"]
_PYTEST += ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider", "--no-skips", "--tb=short"]


def files(names):
    return [f"tests/{'tiers' if name == 'conformance' else 'system/guest'}/test_{name}.py" for name in names.split()]


def boot_all(guest, disks):
    kernel, boots = GUESTS[guest]
    with (disks / "console").open("w") as console:
        options = {"kernel": kernel, "disks": disks, "stdout": console, "stderr": console}
        return [machine.run([*_PYTEST, *files(names)], **options) for names in boots]


@pytest.fixture(scope="module")
def guests(request, tmp_path_factory):
    """Start the chosen guests side by side."""
    chosen = [item.callspec.params["guest"] for item in request.session.items if "guests" in item.fixturenames]
    for guest in chosen:
        parts.kernel(GUESTS[guest][0])
    for name in ("qemu-system-x86_64", "nvme"):
        parts.program(name)
    # The guest cannot write bytecode, and would compile everything at each boot.
    collect = [*_PYTEST, "--collect-only", "tests/system/guest", *files("conformance")]
    writing = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run(collect, cwd=parts.ROOT, env=writing, capture_output=True, check=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        folders = {guest: tmp_path_factory.mktemp("guest") for guest in chosen}
        yield {guest: (pool.submit(boot_all, guest, disks), disks) for guest, disks in folders.items()}


@pytest.mark.parametrize("guest", GUESTS)
def test_everything_passes_in_the_guest(guests, guest):
    running, disks = guests[guest]
    try:
        statuses = running.result()
    finally:
        print((disks / "console").read_text(errors="replace"))
    assert not any(statuses)
