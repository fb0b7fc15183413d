import asyncio

import pytest

from kvtier import machine
from tests.support.blocks import MIB, open_cache, tier
from tests.support.fake_time import on_fake_time

CALM = {
    "proc/meminfo": "MemTotal: 1000000 kB\nMemAvailable: 500000 kB\n",
    "proc/self/status": "VmRSS: 1000 kB\nVmSwap: 0 kB\n",
    "proc/self/cgroup": "0::/pod/app\n",
    "proc/pressure/memory": "some avg10=0.00 avg60=0.00\nfull avg10=0.00 avg60=0.00\n",
    "cgroup/pod/app/memory.max": "max\n",
    "cgroup/pod/memory.max": "100000000\n",
    "cgroup/pod/memory.current": "99000000\n",
    "cgroup/pod/memory.stat": "active_file 20000000\ninactive_file 30000000\n",
}


@pytest.mark.parametrize(
    ("alarm", "file", "bad", "easing"),
    [
        ("ram", "proc/meminfo", *(f"MemTotal: 100 kB\nMemAvailable: {free} kB\n" for free in (2, 8))),
        ("swap", "proc/self/status", *(f"VmRSS: 1000 kB\nVmSwap: {out} kB\n" for out in (100, 7))),
        ("psi", "proc/pressure/memory", "some avg10=25.00\n", "some avg10=5.00\n"),
        ("cgroup", "cgroup/pod/memory.stat", "inactive_file 0\n", "inactive_file 7000000\n"),
    ],
)
@on_fake_time
async def test_each_sign_raises_an_alarm_once_and_the_host_tier_keeps_its_size(
    fake, tmp_path, monkeypatch, caplog, alarm, file, bad, easing
):
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    for name, text in CALM.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    async with open_cache(host={"capacity": MIB}) as cache:
        for text, alarms in ((easing, []), (bad, [alarm]), (easing, [alarm]), (CALM[file], [])):
            (tmp_path / file).write_text(text)
            await asyncio.sleep(11)
            assert cache.stats()["memory_pressure"]["alarms"] == alarms
            assert tier(cache, "host")["capacity_bytes"] == MIB
    assert (caplog.text.count("Memory is short"), caplog.text.count("no longer short")) == (1, 1)


def test_this_hosts_readings_are_shares():
    readings = machine.memory_readings()
    assert 0 < readings["ram"] < 1 and all(0 <= reading <= 1 for reading in readings.values())
