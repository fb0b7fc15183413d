"""`kvtier doctor`'s checks of the SSD store: whether it opens, its I/O path, placement hints, key and volume."""

import asyncio
import os
import shutil
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kvtier import machine
from kvtier.cli.doctor.check import Diagnosis, Severity
from kvtier.cli.doctor.drives import check_together, existing_layout, planned_drives
from kvtier.errors import KVTierError
from kvtier.io.block import BlockDevice, is_device
from kvtier.placement.base import Streams
from kvtier.placement.handles import Roles
from kvtier.settings import DriveSettings, SsdSettings, WorkerSettings
from kvtier.settings.units import format_size
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd import capacities
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.store import access, directory, header, hints, secret
from kvtier.tiers.ssd.store.device import Device

_STREAMS_WANTED = {"lifetime": 3, "phase": 2}

_HUB_VARIABLES = {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}  # the first one set wins


def check_store(ssd: SsdSettings | None, worker: WorkerSettings, if_missing: Severity) -> list[Diagnosis]:
    """Check the store and its drives. `if_missing` is the severity to report if direct I/O is not available."""
    if ssd is None:
        none = Diagnosis("disk", "ok", "No SSD tier is set. Set ssd.path and ssd.capacity to add one.")
        return [_direct_io(Path.cwd(), if_missing), none]
    checks, drives = [], planned_drives(ssd)
    can_open = not ssd.required or not all(drive.why_absent for drive in drives)
    for drive in drives:
        own = drive.settings
        if can_open and drive.why_absent:
            found = [Diagnosis("disk", "warn", f"The cache would go on without {own.path}. {drive.why_absent}")]
        else:
            found = [*_check_drive(own, worker, if_missing), *filter(None, [check_key(own), check_volume(own)])]
        checks += [replace(check, name=f"{check.name} {own.path}") for check in found] if drives[1:] else found
    sizes = {drive.settings.path: drive.capacity_bytes for drive in drives}
    if all(sizes.values()) and (difference := capacities.difference(ssd.capacity, sizes)):
        checks.append(Diagnosis("capacity", "warn", difference))
    return [*checks, check_together(drives)] if drives[1:] else checks


def _check_drive(ssd: DriveSettings, worker: WorkerSettings, if_missing: Severity) -> list[Diagnosis]:
    if is_device(ssd.path):
        return _device(ssd, worker)
    if directory.is_missing_device(ssd.path):
        return [_disk(ssd)]
    checks = [_direct_io(machine.nearest_directory(ssd.path), if_missing), _disk(ssd)]
    if ssd.io == "passthru":
        checks.append(
            Diagnosis("I/O", "fail", "Passthru needs an NVMe namespace, not a file.", "Set ssd.io to 'auto'.")
        )
    return [*checks, _file_hints(ssd)]


def _direct_io(path: Path, if_missing: Severity) -> Diagnosis:
    try:
        file, why_buffered = access.open_file(path, os.O_RDWR | os.O_TMPFILE)
    except OSError as error:
        return Diagnosis("O_DIRECT", "warn", f"Cannot try it in {path}: {error.strerror}.", "Check ssd.path.")
    file.close()
    if why_buffered:
        found = f"Not at {path}: {why_buffered}, so I/O there is buffered, on threads."
        return Diagnosis("O_DIRECT", if_missing, found, "Put ssd.path on a local NVMe drive with ext4 or XFS.")
    return Diagnosis("O_DIRECT", "ok", f"Works at {path} ({machine.filesystem_type(path)}).")


def _disk(ssd: DriveSettings) -> Diagnosis:
    try:
        if store := directory.inspect(ssd.path):
            target, needed_bytes = ssd.path / directory.STORE_NAME, 0
            found = f"{ssd.path} holds a store of {format_size(store.capacity_bytes)}."
        else:
            target, needed_bytes = machine.nearest_directory(ssd.path), directory.capacity_for_new_store(ssd)
            found = f"A store of {format_size(needed_bytes)} will be made at {ssd.path}."
    except KVTierError as error:
        return Diagnosis("disk", "fail", str(error))
    if not os.access(target, os.R_OK | os.W_OK):
        return Diagnosis("disk", "fail", f"This user cannot write to {target}.", "Change its owner, or ssd.path.")
    free_bytes = shutil.disk_usage(target).free
    found += f" {format_size(free_bytes)} is free."
    if needed_bytes > free_bytes:
        return Diagnosis("disk", "fail", found, "Lower ssd.capacity, or free some space.")
    return Diagnosis("disk", "ok", found)


def _file_hints(ssd: DriveSettings) -> Diagnosis:
    support, under = hints.on_file(ssd), BlockDevice.under(ssd.path)
    if support.kind == "write_life":
        return Diagnosis(
            "hints", "ok", "Write-life hints reach the drive, if the filesystem passes them on, as ext4 does."
        )
    found = f"None reach the drive: {support.why_none}."
    if under and under.disk.write_streams and ssd.placement != "none":
        return Diagnosis(
            "hints", "warn", found, "This drive has FDP. Give kvtier a whole namespace: `kvtier store init`."
        )
    return Diagnosis("hints", "ok", found)


def _device(ssd: DriveSettings, worker: WorkerSettings) -> list[Diagnosis]:
    checks = []
    try:
        with header.explaining_errors(ssd.path), closing(Device(ssd.path)) as device:
            layout = device.enter(ssd)
            checks.append(Diagnosis("disk", "ok", f"{ssd.path} holds a store of {format_size(layout.capacity_bytes)}."))
            how = asyncio.run(_try_drive(ssd, device))
            time_limit = _unit_time_limit(ssd, device, layout, how.io)
    except KVTierError as error:
        return [*checks, Diagnosis("I/O" if checks else "disk", "fail", str(error))]
    found = f"Commands go by {how.io}"
    found += f", {format_size(how.command_bytes)} at most in each" if how.command_bytes else ""
    found += f": {how.fallback}." if how.fallback else "."
    checks.append(Diagnosis("I/O", "warn" if how.fallback else "ok", found))
    return [*checks, _device_hints(ssd, worker, device, layout, how.io), *time_limit]


def _unit_time_limit(ssd: DriveSettings, device: Device, layout: Superblock, how: str) -> list[Diagnosis]:
    if device.namespace is None or not hints.on_device(ssd, how, layout, device).names_handles:
        return []
    if not (limit_s := device.namespace.unit_time_limit_s(device.file.fileno())):
        return []
    found = (
        f"The drive may leave a reclaim unit part empty after {limit_s} s. A stream that writes less than "
        f"{format_size(layout.unit_bytes)} in that time has segments that span units, which adds wear."
    )
    fix = "Use fewer streams (ssd.placement 'worker'), or an FDP configuration without a time limit."
    return [Diagnosis("reclaim units", "warn", found, fix)]


async def _try_drive(ssd: DriveSettings, device: Device) -> access.Access:
    drive, how = access.open_drive(device.file, None, ssd.io, device)
    drive.close()
    return how


def _device_hints(
    ssd: DriveSettings, worker: WorkerSettings, device: Device, layout: Superblock, how: str
) -> Diagnosis:
    support = hints.on_device(ssd, how, layout, device)
    if not support.names_handles or device.namespace is None:
        found = f"None reach the drive: {support.why_none}."
        if ssd.placement == "none" or not (layout.unit_bytes or not device.why_no_fdp):
            return Diagnosis("hints", "ok", found)
        fix = "Set ssd.io to 'auto'." if ssd.io != "auto" else "See to what keeps passthru or FDP from this process."
        return Diagnosis("hints", "warn", found, fix if layout.unit_bytes else "Run `kvtier store init --erase` again.")
    handles = len(device.namespace.hints)
    streams = Streams(Roles.of(handles).streams(layout.segments), worker.rank, worker.count)
    found = (
        f"FDP placement reaches the drive by {'passthru' if support.kind == 'fdp' else 'write streams'}. It has "
        f"{handles} handles and units of {format_size(layout.unit_bytes)}, which leaves this store {streams.count} "
        + ("stream." if streams.count == 1 else "streams.")
    )
    if streams.count < (wanted := _STREAMS_WANTED.get(ssd.placement, 1) * worker.count):
        found += f" `{ssd.placement}` with worker.count {worker.count} could use {wanted}, so some are shared."
        short_of_handles = streams.count == len(Roles.of(handles).stream_handles)
        fix = "Give the namespace more handles." if short_of_handles else "Give the store more capacity."
        return Diagnosis("hints", "warn", found, fix)
    return Diagnosis("hints", "ok", found)


def check_key(ssd: DriveSettings) -> Diagnosis | None:
    """Check the encryption key, without ever showing it. Return None if no key is given or needed."""
    layout = existing_layout(ssd)
    try:
        key = Secret.find(ssd)
        if layout is not None:
            secret.check(layout, key, ssd.path)
    except KVTierError as error:
        return Diagnosis("key", "fail", str(error))
    if key is None:
        return None
    found = f"{key.source} holds " + ("the store's key." if layout else "a key, so a new store will be encrypted.")
    if ssd.key_file and ssd.key_file.stat().st_mode & stat.S_IROTH:
        return Diagnosis("key", "warn", f"{found} Its mode lets any user read it.", "Run `chmod o-r` on it.")
    return Diagnosis("key", "ok", found)


def check_volume(ssd: DriveSettings) -> Diagnosis | None:
    """Warn if the store shares a volume with Hugging Face's model cache. Return None for a store on a device."""
    if is_device(ssd.path) or directory.is_missing_device(ssd.path):
        return None
    variable = next((name for name in _HUB_VARIABLES if os.environ.get(name)), None)
    if variable:
        models = _expanded(os.environ[variable]) / _HUB_VARIABLES[variable]
    else:
        models = _expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface/hub"
        if not os.path.isdir(models):
            return Diagnosis("volume", "ok", "There is no model cache to share one with.")
    ours, theirs = machine.mount_of(ssd.path), machine.mount_of(models)
    if ours is None or theirs is None:
        return Diagnosis("volume", "warn", "Which volume holds the store cannot be told.", "Mount /proc.")
    if ours.device != theirs.device:
        return Diagnosis("volume", "ok", f"The model cache at {models} is on another.")
    return Diagnosis(
        "volume",
        "warn",
        f"The store shares {ours.path} with the model cache at {models}. It takes all of its capacity at once, which "
        "a download may then lack, and loading a model slows its reads.",
        f"Put ssd.path on a drive of its own, or point {variable or 'HF_HOME'} at another volume.",
    )


def _expanded(text: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(text)))
