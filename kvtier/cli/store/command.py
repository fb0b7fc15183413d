"""`kvtier store`: the commands that create, inspect, resize and verify an SSD store."""

import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import click

from kvtier.cli.common.options import CommandGroup, echo_result, json_option
from kvtier.cli.store.contents import contents_table
from kvtier.cli.store.options import drive_settings, key_errors_name_the_option, key_file_option, ssd_settings
from kvtier.cli.store.purge import purge
from kvtier.errors import KVTierError
from kvtier.io.block import is_device
from kvtier.settings.units import exact_size, format_size
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.admin.holdings import Holdings
from kvtier.tiers.ssd.admin.resize import WouldEmpty, resize_store
from kvtier.tiers.ssd.admin.verify import verify_store
from kvtier.tiers.ssd.store import directory, header
from kvtier.tiers.ssd.store.device import Device

_MAX_LINES = 10


@click.group(cls=CommandGroup)
def store() -> None:
    """Look after an SSD store: a directory, a block device or an NVMe namespace."""


store.add_command(purge)


@store.command()
@click.argument("path")
@click.option("--capacity", metavar="SIZE", help="Such as 800GiB. On a device it is all of it by default.")
@click.option("--erase", is_flag=True, help="Needed for a device, all of which is erased, and to replace a store.")
@key_file_option
@json_option
def init(path: str, capacity: str | None, erase: bool, key_file: str | None, as_json: bool) -> None:
    """Make an empty store at PATH, which is encrypted if a key is given.

    A device that is mounted, held, partitioned or carries another signature is refused, even with --erase.
    """
    settings = drive_settings(path, capacity=capacity, key_file=key_file)
    with key_errors_name_the_option():
        key = Secret.find(settings)
    if is_device(settings.path):
        with header.explaining_errors(settings.path), closing(Device(settings.path)) as device:
            layout, why_no_fdp = device.make_store(settings.capacity, erase=erase, key=key), device.why_no_fdp
    else:
        if settings.capacity is None and not directory.is_missing_device(settings.path):
            raise click.UsageError("A store in a directory needs --capacity.")
        layout, why_no_fdp = directory.make_store(settings, erase=erase, key=key), "the store is a file"
    made = survey.describe(settings.path, layout) | {"fdp": not why_no_fdp, "why_no_fdp": why_no_fdp}
    echo_result(as_json, made, f"Made a store at {settings.path}.\n{_table(_shape(made))}")


@store.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@key_file_option
@json_option
def inspect(paths: Sequence[str], key_file: str | None, as_json: bool) -> None:
    """Show which models the store at PATH holds, and how its drives wear. It may be in use.

    Name all of its drives. An encrypted store shows names only with its key.
    """
    settings, holdings = ssd_settings(paths, key_file=key_file), Holdings()
    with key_errors_name_the_option():
        key = Secret.find(settings)
        drives = [survey.survey(path, key, holdings) for path in settings.paths]
    found = {"drives": drives} | holdings.as_json() if drives[1:] else drives[0]
    tables = [*map(_inspected, drives), *([contents_table(found["namespaces"])] if found["namespaces"] else [])]
    echo_result(as_json, found, "\n\n".join(tables))


@store.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--capacity", metavar="SIZE", required=True, help="Of all drives together, such as 2TiB.")
@click.option("--yes", is_flag=True, help="Do not ask if a drive has to be emptied.")
@json_option
def resize(paths: Sequence[str], capacity: str, yes: bool, as_json: bool) -> None:
    """Change the capacity of the store at PATH, which no process may have open. Name all of its drives.

    It keeps all blocks that fit, the most useful first. If it is cut short, run it again.
    """
    settings = ssd_settings(paths, capacity=capacity)
    try:
        done = resize_store(settings, may_empty=yes)
    except WouldEmpty as loss:
        if not _has_terminal():
            raise KVTierError(f"{loss} Add --yes to go ahead. It was left as it is.") from None
        click.confirm(f"{loss} Go ahead?", abort=True, err=True)
        done = resize_store(settings, may_empty=True)
    drives = [
        survey.describe(path, own.after)
        | {
            "previous_capacity_bytes": own.before.capacity_bytes,
            "emptied": own.emptied,
            "dropped_blocks": own.dropped_blocks,
        }
        for path, own in zip(settings.paths, done, strict=True)
    ]
    echo_result(as_json, {"drives": drives} if drives[1:] else drives[0], "\n".join(map(_resized, drives)))


@store.command()
@click.argument("path")
@json_option
def verify(path: str, as_json: bool) -> None:
    """Read all of the store at PATH, and say what is damaged and what that costs.

    It changes nothing and needs no key, and the store may be in use. Exits with 1 if there is damage.
    """
    found = verify_store(drive_settings(path).path)
    echo_result(as_json, found, _verdict(found))
    if not found["ok"]:
        raise SystemExit(1)


def _inspected(found: dict[str, Any]) -> str:
    rows = {"Store": f"{found['path']}, format {found['format']}, made {found['created']}", **_shape(found)}
    rows["In use"] = "yes" if found["in_use"] else "not through this path"
    if found["missing_bytes"]:
        rows["Damage"] = f"its file is short by {format_size(found['missing_bytes'])}, and blocks that lay there miss"
    rows["Holds"] = f"{found['blocks']} blocks, in {found['used_segments']} of its segments"
    if found["read_errors"]:
        rows["Holds"] += f", or more: {found['read_errors']} reads of the index failed"
    for handle in found["handles"]:
        rows[f"Handle {handle['handle']}"] = f"{format_size(handle['stored_bytes'])} ({handle['role']})"
    if found["why_no_names"]:
        rows["Names"] = f"not shown: {found['why_no_names']}"
    rows["Drive"] = _wear(found["drive"]) if found["drive"] else f"no counters: {found['why_no_drive_counters']}"
    return _table(rows)


def _resized(drive: dict[str, Any]) -> str:
    before, after = exact_size(drive["previous_capacity_bytes"]), exact_size(drive["capacity_bytes"])
    if before == after:
        return f"The store at {drive['path']} has {before} already."
    kept = (
        f"Its {drive['dropped_blocks']} least useful blocks did not fit."
        if drive["dropped_blocks"]
        else "It has all its blocks."
    )
    return (
        f"Resized the store at {drive['path']} from {before} to {after}, of which {format_size(drive['usable_bytes'])} "
        f"is usable. {'It is empty.' if drive['emptied'] else kept}"
    )


def _verdict(found: dict[str, Any]) -> str:
    lines = []
    for cost in dict.fromkeys(damage["cost"] for damage in found["damage"]):
        alike = [damage for damage in found["damage"] if damage["cost"] == cost]
        for damage in alike[:_MAX_LINES]:
            place = "Store" if damage["segment"] is None else f"Segment {damage['segment']}"
            lines.append(f"{place:13} {damage['found']}")
        if len(alike) > _MAX_LINES:
            lines.append(f"{'':13} And in {len(alike) - _MAX_LINES} more segments, which --json lists.")
        lines.append(f"{'':13} Cost: {cost}")
    checked = f"Checked {found['checked_blocks']} blocks ({format_size(found['checked_bytes'])})."
    if found["ok"]:
        return f"{checked} The store at {found['path']} has no damage."
    lost = f", and has lost about {found['lost_blocks']} of its blocks" if found["lost_blocks"] else ""
    return "\n".join([*lines, f"{checked} The store at {found['path']} is damaged{lost}."])


def _has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _shape(found: dict[str, Any]) -> dict[str, str]:
    """Return the rows that both `init` and `inspect` print."""
    segments = f"{found['segments']} segments of {format_size(found['segment_bytes'])}"
    fdp = f"{'made with it, but ' if found['unit_bytes'] else 'no: '}{found['why_no_fdp']}"
    if found["fdp"]:
        unit_bytes = found["unit_bytes"]
        fdp = f"reclaim units of {format_size(unit_bytes)}" if unit_bytes else "on, but the store was made without it"
    return {
        "Capacity": f"{format_size(found['capacity_bytes'])}, as {segments}",
        "Usable": f"{format_size(found['usable_bytes'])}; the rest keeps reclaim cheap",
        "Encrypted": "yes" if found["encrypted"] else "no",
        "FDP": fdp,
    }


def _wear(drive: dict[str, int]) -> str:
    host_bytes, media_bytes = drive["host_written_bytes"], drive["media_written_bytes"]
    ratio = f", {media_bytes / host_bytes:.2f} times as much" if host_bytes else ""
    return f"hosts wrote {format_size(host_bytes)}, and the media {format_size(media_bytes)}{ratio}"


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:11} {value}" for name, value in rows.items())
