"""For tests that run in the guest: its drives, what nvme-cli says of them, and processes that start at once."""

import asyncio
import functools
import json
import mmap
import multiprocessing
import os
import subprocess
import time
import traceback
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

from click.testing import CliRunner

from kvtier.cli import main
from kvtier.machine import kernel_version, read_text
from kvtier.tiers.ssd.store.device import Device
from tests.support.emulated import DRIVES

KEPT = Path("/run/job")
"""What is put here survives a reboot."""
NOBODY = 65534
HAS_WRITE_STREAMS = kernel_version() >= (6, 16)

_TARGET = Path("/sys/kernel/config/nvmet")


def node(name):
    """Return the block node of an emulated drive. Anywhere but in the guest there is none."""
    assert "kvtier.guest" in Path("/proc/cmdline").read_text().split(), "this runs only in the guest: make fdp"
    if name == "fabrics":
        _connect()
    deadline_s = time.monotonic() + 30
    while time.monotonic() < deadline_s:
        for entry in Path("/sys/block").iterdir():
            label = entry / "device" / ("model" if name == "scsi_debug" else "serial")
            if read_text(label).strip() in (name, f"kvtier-{name}") and Path("/dev", entry.name).exists():
                return Path("/dev", entry.name)
        time.sleep(0.1)
    raise AssertionError(f"there is no drive called {name}")


def generic_node(name):
    return Path("/dev", next(Path("/sys/block", node(name).name, "device").glob("ng*")).name)


def store_on(name, capacity=None):
    """Return the node of a drive that has an empty store, and no handle part of the way through a unit."""
    with closing(Device(path := node(name))) as device:
        device.make_store(capacity, erase=True)
        for hint in range(len(device.namespace.placement_ids) if device.namespace else 0):
            device.namespace.start_unit(device.file.fileno(), hint + 1)
    return path


def wipe(name):
    run("blkdiscard", "--force", path := node(name))
    return path


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def filled(name):
    """Return, by placement id, the bytes in each present reclaim unit that has any, as nvme-cli reports them."""
    drive = DRIVES[name]
    listed = json.loads(run("nvme", "fdp", "status", generic_node(name), "--output-format=json"))["ruhss"]
    return {row["pid"]: used for row in listed if (used := drive.unit_bytes - row["ruamw"] * drive.lba_bytes)}


def host_written_bytes(name):
    return int(json.loads(run("nvme", "fdp", "stats", generic_node(name), "-e", 1, "--output-format=json"))["hbmw"])


def write_commands(path):
    return json.loads(run("nvme", "smart-log", path, "--output-format=json"))["host_write_commands"]


def read_raw(path, offset, size):
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file, mmap.mmap(-1, size) as buffer:
        os.preadv(file.fileno(), [buffer], offset)
        return bytes(buffer)


def kvtier(*arguments, **settings):
    """Run the command in this process, where it starts ten seconds sooner."""
    variables = {f"KVTIER_SSD__{name.upper()}": str(value) for name, value in settings.items()}
    return CliRunner().invoke(main, list(map(str, arguments)), env=variables, catch_exceptions=False)


def kvtier_json(*arguments):
    result = kvtier(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def doctor(**settings):
    return {check["name"]: check for check in json.loads(kvtier("doctor", "--json", **settings).stdout)["checks"]}


class Child:
    """A forked process that runs `work(say)`. It is killed at the end of a `with` block."""

    def __init__(self, work):
        self._pipe, theirs = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(work, theirs))
        self._process.start()
        theirs.close()

    def hear(self):
        """Return the next thing that it said, or at last its result."""
        failed, heard = self._pipe.recv()
        assert not failed, heard
        return heard

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @staticmethod
    def _run(work, pipe):
        try:
            result = work(lambda said: pipe.send((False, said)))
            pipe.send((False, asyncio.run(result) if asyncio.iscoroutine(result) else result))
        except BaseException:
            pipe.send((True, traceback.format_exc()))


def become_nobody():
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


@contextmanager
def given_to_nobody(*paths):
    try:
        for path in paths:
            os.chown(path, NOBODY, NOBODY)
        yield
    finally:
        for path in paths:
            os.chown(path, 0, 0)


@contextmanager
def mounted(path, at):
    at.mkdir()
    run("mount", path, at)
    try:
        yield at
    finally:
        run("umount", at)


@contextmanager
def target_away():
    link = _TARGET / "ports/1/subsystems/fabrics"
    link.unlink()
    try:
        yield
    finally:
        link.symlink_to(_TARGET / "subsystems/fabrics")


@contextmanager
def path_in_state(ana_state):
    """Have the target report this of its one path, as it would during a failover."""
    setting = _TARGET / "ports/1/ana_groups/1/ana_state"
    setting.write_text(ana_state)
    try:
        (shown,) = Path("/sys/block", node("fabrics").name, "device").glob("nvme*/nvme*c*/ana_state")
        while read_text(shown).strip() != ana_state:
            time.sleep(0.05)
        yield
    finally:
        setting.write_text("optimized")


def disconnect():
    run("nvme", "disconnect", "--nqn=fabrics")
    _connect.cache_clear()


@functools.cache
def _export():
    """With the kernel's own target, on the guest's loopback."""
    values = {
        "subsystems/fabrics/attr_allow_any_host": 1,
        "subsystems/fabrics/attr_serial": "kvtier-fabrics",
        "subsystems/fabrics/namespaces/1/device_path": node("exported"),
        "subsystems/fabrics/namespaces/1/enable": 1,
        "ports/1/addr_trtype": "tcp",
        "ports/1/addr_adrfam": "ipv4",
        "ports/1/addr_traddr": "127.0.0.1",
        "ports/1/addr_trsvcid": 4420,
    }
    for name, value in values.items():
        (_TARGET / name).parent.mkdir(parents=True, exist_ok=True)
        (_TARGET / name).write_text(str(value))
    (_TARGET / "ports/1/subsystems/fabrics").symlink_to(_TARGET / "subsystems/fabrics")


@functools.cache
def _connect():
    _export()
    host = uuid.uuid4()
    identity = f"--hostid={host} --hostnqn=nqn.2014-08.org.nvmexpress:uuid:{host}"
    run(*f"nvme connect -t tcp -a 127.0.0.1 -s 4420 -n fabrics --reconnect-delay=1 {identity}".split())
