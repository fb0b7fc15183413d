import importlib.util
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--pure", action="store_true", help="run this process as if the C module had not been built")
    parser.addoption("--no-short-gets", action="store_true", help="make short gets go the way of long ones")
    parser.addoption("--without", action="append", default=[], help="tests that import this package are to fail")


def pytest_configure(config):
    # A shell's background job starts with SIGINT ignored, and tests of Ctrl-C would then wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--pure"):
        assert "kvtier" not in sys.modules
        sys.modules["kvtier._native"] = None


def _lacks_a_package(config, error):
    """Under --without, a file that imports the package is left out, and a test that does is an expected failure."""
    if isinstance(error, ModuleNotFoundError):
        return error.name in config.getoption("--without")
    return error is not None and _lacks_a_package(config, error.__cause__)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and _lacks_a_package(collector.config, report.call.excinfo.value):
        return pytest.CollectReport(collector.nodeid, "passed", None, [])
    return report


def pytest_collection_modifyitems(config, items):
    if config.getoption("--pure"):
        items[:] = [item for item in items if not item.get_closest_marker("native")]
    if config.getoption("--no-short-gets"):
        items[:] = [item for item in items if not item.get_closest_marker("short_gets")]
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and not importlib.util.find_spec("kvtier._native"):
        pytest.skip("the C module is not built")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"Skipped under --no-skips: {report.longrepr}"
    elif call.excinfo and _lacks_a_package(item.config, call.excinfo.value):
        report.outcome, report.wasxfail = "skipped", "it needs a package that --without names"
    return report


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("KVTIER_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _short_gets_as_asked(request):
    if request.config.getoption("--no-short-gets"):
        request.getfixturevalue("no_short_gets")


@pytest.fixture
def no_short_gets(monkeypatch):
    """Most tests' gets are short. With this they run in batches, as long ones do."""
    monkeypatch.setattr("kvtier.engine.calls.short.ShortGets.plan", lambda *_: None)


@pytest.fixture(autouse=True)
def _no_logged_errors(caplog):
    """A bug in a background transfer is logged and reported as a miss, which a test might accept."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def valkey(tmp_path):
    from tests.support.valkey import Valkey

    with Valkey(tmp_path / "valkey") as server:
        yield server


@pytest.fixture
def archive(monkeypatch):
    """Register the example tier of CONTRIBUTING.md, and return the names that it defines."""
    from kvtier.tiers import registry
    from tests.support import manual

    monkeypatch.setattr(registry, "TIER_TYPES", [*registry.TIER_TYPES])
    (block,) = (block for block in manual.blocks("python") if "class ArchiveTier" in block.code)
    names = {"__name__": "archive"}
    exec(compile(block.code, str(block), "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture
def tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


@pytest.fixture
def needs_uring(tmp_path):
    from kvtier.io.ring import Ring
    from kvtier.tiers.ssd.store import access

    try:
        Ring(8).close()
    except OSError as error:
        pytest.skip(f"io_uring is not available: {error}")
    file, why_buffered = access.open_file(tmp_path, os.O_RDWR | os.O_TMPFILE)
    file.close()
    if why_buffered:
        pytest.skip(f"{why_buffered}; give pytest --basetemp on a disk")


@pytest.fixture
def fake(monkeypatch):
    from tests.support.fake_time import FakeTime

    return FakeTime(monkeypatch)


@pytest.fixture
def late_gpu(monkeypatch):
    """Make the CPU behave as a GPU whose streams run as late as they are allowed to."""
    from tests.support.late_gpu import install

    return install(monkeypatch)


@pytest.fixture(params=["late-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def caller(request):
    """An engine that computes on a stream of its own: on the stand-in, and on a real GPU."""
    from tests.support.gpu_callers import Late, Real

    return Real() if request.param == "cuda" else Late(request.getfixturevalue("late_gpu"))


@pytest.fixture
def layer_gate(monkeypatch):
    from tests.support.layers import LayerGate

    yield (layers := LayerGate(monkeypatch))
    layers.let()


@pytest.fixture(params=["cpu", "late-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "late-gpu":
        request.getfixturevalue("late_gpu")
    return "cuda" if request.param == "cuda" else "cpu"
