"""`kvtier store`: looking after an SSD store."""

import json
from contextlib import closing
from typing import Any

import click
import pydantic

from kvtier.cli.options import json_option
from kvtier.devices.block import is_device
from kvtier.settings import SsdSettings
from kvtier.settings.units import format_size
from kvtier.tiers.ssd import directory, header, survey
from kvtier.tiers.ssd.device import Device


@click.group()
def store() -> None:
    """Look after an SSD store: a directory, a block device or an NVMe namespace."""


@store.command()
@click.argument("path")
@click.option("--capacity", metavar="SIZE", help="Such as 800GiB. On a device it is all of it by default.")
@click.option("--erase", is_flag=True, help="Needed for a device, all of which is erased, and to replace a store.")
@json_option
def init(path: str, capacity: str | None, erase: bool, as_json: bool) -> None:
    """Make an empty store at PATH.

    A device that is mounted, held, partitioned or carries another signature is refused, even with --erase.
    """
    settings = _settings(path, capacity)
    if is_device(settings.path):
        with header.explained(settings.path), closing(Device(settings.path)) as device:
            layout, why_no_fdp = device.make_store(settings.capacity, erase=erase), device.why_no_fdp
    else:
        if settings.capacity is None and not directory.is_missing_device(settings.path):
            raise click.UsageError("A store in a directory needs --capacity.")
        layout, why_no_fdp = directory.make_store(settings, erase=erase), "the store is a file"
    made = survey.describe(settings.path, layout) | {"fdp": not why_no_fdp, "why_no_fdp": why_no_fdp}
    click.echo(json.dumps(made, indent=2) if as_json else f"Made a store at {settings.path}.\n{_table(_shape(made))}")


@store.command()
@click.argument("path")
@json_option
def inspect(path: str, as_json: bool) -> None:
    """Show what the store at PATH holds, and how its drive wears. It may be in use."""
    found = survey.survey(_settings(path).path)
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    rows = {"Store": f"{found['path']}, format {found['format']}, made {found['created']}", **_shape(found)}
    rows["In use"] = "yes" if found["in_use"] else "not through this path"
    if found["missing_bytes"]:
        rows["Damage"] = f"its file is short by {format_size(found['missing_bytes'])}, and blocks that lay there miss"
    rows["Holds"] = f"{found['blocks']} blocks, in {found['used_segments']} of its segments"
    if found["read_errors"]:
        rows["Holds"] += f", or more: {found['read_errors']} reads of the index failed"
    for handle in found["handles"]:
        rows[f"Handle {handle['handle']}"] = f"{format_size(handle['stored_bytes'])} ({handle['role']})"
    rows["Drive"] = _wear(found["drive"]) if found["drive"] else f"no counters: {found['why_no_drive_counters']}"
    click.echo(_table(rows))


def _settings(path: str, capacity: str | None = None) -> SsdSettings:
    try:
        return SsdSettings.model_validate({"path": path, "capacity": capacity})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        hint = "PATH" if problem["loc"][0] == "path" else "--capacity"
        raise click.BadParameter(problem["msg"].removeprefix("Value error, "), param_hint=hint) from None


def _shape(found: dict[str, Any]) -> dict[str, str]:
    segments = f"{found['segments']} segments of {format_size(found['segment_bytes'])}"
    usable = f"{format_size(found['usable_bytes'])}; the rest keeps reclaim cheap"
    fdp = f"{'made with it, but ' if found['unit_bytes'] else 'no: '}{found['why_no_fdp']}"
    if found["fdp"]:
        unit_bytes = found["unit_bytes"]
        fdp = f"reclaim units of {format_size(unit_bytes)}" if unit_bytes else "on, but the store was made without it"
    return {"Capacity": f"{format_size(found['capacity_bytes'])}, as {segments}", "Usable": usable, "FDP": fdp}


def _wear(drive: dict[str, int]) -> str:
    host_bytes, media_bytes = drive["host_written_bytes"], drive["media_written_bytes"]
    ratio = f", {media_bytes / host_bytes:.2f} times as much" if host_bytes else ""
    return f"hosts wrote {format_size(host_bytes)}, and the media {format_size(media_bytes)}{ratio}"


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:11} {value}" for name, value in rows.items())
