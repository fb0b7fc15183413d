"""`kvtier doctor`: checks what a cache with these settings would get from this host. It leaves nothing behind.

This module has the command and the checks of the host. A check fails only if the cache would not open or not fit.
"""

import errno
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from kvtier import machine, native
from kvtier.cli.common.model import takes_model
from kvtier.cli.common.options import PathOption, echo_result, json_option
from kvtier.cli.doctor.check import Diagnosis, Severity
from kvtier.cli.doctor.model import check_model
from kvtier.cli.doctor.shared import check_shared
from kvtier.cli.doctor.store import check_store
from kvtier.cli.doctor.vllm import VllmFlags, check_vllm, under_vllm
from kvtier.engine.footprint import Footprint
from kvtier.engine.recording.file import TraceFile
from kvtier.errors import KVTierError
from kvtier.integrations.vllm import config as vllm_config
from kvtier.io.ring import Ring
from kvtier.settings import HbmSettings, Settings, TraceSettings
from kvtier.settings.units import format_size
from kvtier.tiers.host_pool import file as pool_file
from kvtier.tiers.host_pool.tables import PoolShape
from kvtier.tools.sizing.model import ModelSize

_SAFE_RAM_SHARE = 0.8
_COUNT = click.IntRange(1, 1 << 30)


@click.command()
@click.option("--settings", "path", type=PathOption(), help="A TOML, YAML or JSON settings file.")
@click.option("--processes", type=click.IntRange(1), help="How many will run on this host.  [default: worker.count]")
@partial(takes_model, optional=True)
@click.option(
    "--tensor-parallel",
    "ranks",
    type=_COUNT,
    metavar="N",
    default=1,
    show_default=True,
    help="The processes that one copy of the model runs on.",
)
@click.option(
    "--conversation-tokens",
    type=_COUNT,
    metavar="N",
    default=8192,
    show_default=True,
    help="The length of the conversations that are counted.",
)
@click.option("--vllm", "is_vllm", is_flag=True, help="Check the settings as vLLM would use them, and vLLM's version.")
@click.option(
    "--vllm-flags",
    metavar="TEXT",
    help="Also check these flags of `vllm serve`, or this JSON of --kv-transfer-config. They can replace --settings.",
)
@json_option
def doctor(
    path: Path | None,
    processes: int | None,
    model: ModelSize | None,
    ranks: int,
    conversation_tokens: int,
    is_vllm: bool,
    vllm_flags: str | None,
    as_json: bool,
) -> None:
    """Say what this host and these settings will really get, and what to change.

    With a model, it also says how much of that each tier holds.
    Exits with 1 if a cache with these settings would not open or not fit.
    """
    if is_vllm or vllm_flags is not None:
        flags = None if vllm_flags is None else VllmFlags.parse(vllm_flags)
        given = vllm_config.read_settings(path) if path else (flags and flags.settings) or Settings()
        settings, ranks = under_vllm(given, flags), 1  # one cache holds the rows of all ranks
        of_vllm = check_vllm(given, flags, processes or settings.worker.count)
    else:
        settings, of_vllm = Settings.from_file(path) if path else Settings(), []
    footprint = Footprint.of(settings, processes)
    checks = run_checks(settings, footprint) + of_vllm
    sized = {}
    if model:
        of_model, rooms = check_model(model, settings, ranks, conversation_tokens)
        checks += of_model
        sized = {"model": model.as_json(), "room": {tier: asdict(room) for tier, room in rooms.items()}}
    ok = all(check.status != "fail" for check in checks)
    report = {"ok": ok, "checks": [asdict(check) for check in checks], "memory": asdict(footprint)}
    echo_result(as_json, report | sized | {"settings": _redacted(settings)}, "\n".join(map(_describe, checks)))
    if not ok:
        raise SystemExit(1)


def run_checks(settings: Settings, footprint: Footprint) -> list[Diagnosis]:
    """Run every check that applies to these settings."""
    ssd, pool = settings.ssd, settings.host and settings.host.path
    taken_bytes = pool_file.allocated_bytes(pool) if pool else 0
    if_missing: Severity = "fail" if ssd and ssd.io in ("uring", "passthru") else "warn"
    checks = [
        _io_uring(if_missing),
        _c_module(),
        _huge_pages(),
        _memlock(settings.host.capacity if settings.host else 0),
        _ram(footprint, taken_bytes),
        _swap(footprint, taken_bytes),
        *([_pool(pool, settings.host.capacity)] if pool and settings.host else []),
        *check_store(ssd, settings.worker, if_missing),
    ]
    if settings.shared:
        checks += check_shared(settings)
    if not settings.enabled:
        checks.append(
            Diagnosis("enabled", "warn", "The cache is turned off, so every get misses.", "Set enabled = true.")
        )
    if settings.trace:
        checks.append(_trace(settings.trace, settings.chunk_tokens))
    return [*checks, _hbm(settings.hbm)] if settings.hbm else checks


def _io_uring(if_missing: Severity) -> Diagnosis:
    try:
        Ring(8).close()
    except OSError as error:
        fix = "Use Linux 6.1 or later (5.6 or later on x86-64)."
        if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
            fix = (
                "In a container, allow io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile. "
                f"On the host, run `sysctl kernel.io_uring_disabled=0`. {fix}"
            )
        elif error.errno == errno.ENOMEM:
            fix = "Raise the memlock limit (`ulimit -l`), which rings count against."
        return Diagnosis(
            "io_uring", if_missing, f"Not available ({error.strerror}), so only threads can reach the SSD.", fix
        )
    return Diagnosis("io_uring", "ok", "Available.")


def _c_module() -> Diagnosis:
    if native.MODULE is None:
        fix = "Install a C compiler and Python's headers, then install kvtier again with `--force-reinstall`."
        found = "Not built. Everything works, but small blocks are slower, and by default KV is not packed."
        return Diagnosis("C module", "warn", found, fix)
    return Diagnosis("C module", "ok", "Built.")


def _huge_pages() -> Diagnosis:
    mode = machine.huge_page_mode()
    if mode == "never":
        fix = "Run `echo madvise > /sys/kernel/mm/transparent_hugepage/enabled` as root."
        return Diagnosis("huge pages", "warn", "Transparent huge pages are off, which slows large transfers.", fix)
    return Diagnosis("huge pages", "ok", f"Transparent huge pages are on ({mode}).")


def _memlock(host_bytes: int) -> Diagnosis:
    limit_bytes = machine.memlock_limit_bytes()
    if limit_bytes is None:
        return Diagnosis("memlock", "ok", "This process may lock any amount.")
    if host_bytes <= limit_bytes:
        return Diagnosis("memlock", "ok", f"The limit of {format_size(limit_bytes)} covers the host tier.")
    return Diagnosis(
        "memlock",
        "warn",
        f"The limit is {format_size(limit_bytes)}, below host.capacity ({format_size(host_bytes)}). "
        "Unless a GPU driver pins the host tier, it can be swapped out.",
        "Use `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, or `--ulimit memlock=-1` in Docker.",
    )


def _pool(directory: Path, capacity_bytes: int) -> Diagnosis:
    try:
        pool_file.check_place(directory, capacity_bytes)
        found_bytes = pool_file.existing_capacity(directory)
    except KVTierError as error:
        return Diagnosis("host pool", "fail", f"No pool can be opened at {directory}.", str(error))
    if found_bytes and found_bytes != PoolShape.of(capacity_bytes).capacity_bytes:
        found = (
            f"host.capacity is {format_size(capacity_bytes)}, but the pool at {directory} has "
            f"{format_size(found_bytes)}. It keeps that size while it is in use, and is then made anew, empty."
        )
        return Diagnosis("host pool", "warn", found, "Stop all of its processes at once, or set host.capacity back.")
    if taken_bytes := pool_file.allocated_bytes(directory):
        return Diagnosis("host pool", "ok", f"There is one at {directory}, which takes {format_size(taken_bytes)}.")
    return Diagnosis("host pool", "ok", f"The first process will make one at {directory}.")


def _ram(footprint: Footprint, taken_bytes: int) -> Diagnosis:
    """`taken_bytes` are those of a pool that is there already."""
    if (available_bytes := machine.available_ram_bytes()) is None:
        return Diagnosis("RAM", "warn", f"The cache takes {footprint}, and free RAM cannot be read.", "Mount /proc.")
    available_bytes += taken_bytes
    found = f"The cache takes {footprint}. {format_size(available_bytes)} is available."
    if footprint.host_ram_bytes <= _SAFE_RAM_SHARE * available_bytes:
        return Diagnosis("RAM", "ok", found)
    status: Severity = "fail" if footprint.host_ram_bytes > available_bytes else "warn"
    return Diagnosis("RAM", status, found, "Lower host.capacity, if set, run fewer processes, or add RAM.")


def _swap(footprint: Footprint, taken_bytes: int) -> Diagnosis:
    if (room := machine.ram_before_swap()) is None:
        return Diagnosis("swap", "warn", "Whether the cache would be swapped out cannot be told.", "Mount /proc.")
    room = room._replace(size_bytes=room.size_bytes + taken_bytes)
    if footprint.host_ram_bytes <= _SAFE_RAM_SHARE * room.size_bytes:
        return Diagnosis(
            "swap", "ok", "The cache fits without it." if room.swaps else "There is none, and none is needed."
        )
    verb = "would" if footprint.host_ram_bytes > room.size_bytes else "may"
    found = f"The cache takes {format_size(footprint.host_ram_bytes)}, and {room.bound} has "
    found += f"{format_size(room.size_bytes)} to spare. "
    if room.swaps:
        found += f"That {verb} push {room.bound} into swap, which is slow, and leaves KV bytes where no purge reaches."
    else:
        found += f"There is no swap to use, so the kernel {verb} stall or kill a process."
    max_bytes = int(_SAFE_RAM_SHARE * room.size_bytes) // footprint.processes
    what = f"each process takes {format_size(max_bytes)}"
    if footprint.pool_bytes:
        what = f"the cache takes {format_size(max_bytes * footprint.processes)}"
    fix = f"Lower host.capacity until {what} or less, or give {room.bound} more."
    return Diagnosis("swap", "warn", found, fix)


def _trace(trace: TraceSettings, chunk_tokens: int) -> Diagnosis:
    try:
        TraceFile(trace, chunk_tokens).check()
    except KVTierError as error:
        return Diagnosis("trace", "fail", str(error))
    return Diagnosis("trace", "ok", f"Requests are recorded in {trace.path}, up to {format_size(trace.max_size)}.")


def _hbm(hbm: HbmSettings) -> Diagnosis:
    if hbm.device == "cpu":
        return Diagnosis("HBM", "ok", "hbm.device is cpu, so the tier is in ordinary RAM.")
    import torch

    from kvtier.memory.gpu import resolve_device

    try:
        device = resolve_device(hbm.device, "hbm.device")
    except KVTierError as error:
        return Diagnosis("HBM", "fail", str(error))
    free_bytes = torch.cuda.mem_get_info(device)[0]
    found = f"hbm.capacity is {format_size(hbm.capacity)}, and {device} has {format_size(free_bytes)} free."
    if hbm.capacity > free_bytes:
        return Diagnosis("HBM", "fail", found, "Lower hbm.capacity.")
    return Diagnosis("HBM", "ok", found)


def _redacted(settings: Settings) -> dict[str, Any]:
    """Return the settings for printing. A `key_file` that names no file is hidden, as it may be the key itself."""
    values = settings.model_dump(mode="json")
    for section in filter(None, (values["ssd"], values["shared"])):
        if section["key_file"] and not os.path.exists(section["key_file"]):
            section["key_file"] = "(no such file)"
    return values


def _describe(check: Diagnosis) -> str:
    status = click.style(f"{check.status:4}", fg={"ok": "green", "warn": "yellow"}.get(check.status, "red"))
    return f"{status}  {check.name:10}  {check.found}" + (f"\n{'':18}Fix: {check.fix}" if check.fix else "")
