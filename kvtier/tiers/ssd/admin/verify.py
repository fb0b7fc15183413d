"""Reading all of a store to find damage. Nothing is written and no key is needed, and the store may be in use."""

import asyncio
import io
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.errors import KVTierError
from kvtier.io.threads import ThreadDrive
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.admin.verify_index import Flaws, index_flaws
from kvtier.tiers.ssd.admin.verify_payloads import check_payloads
from kvtier.tiers.ssd.admin.verify_reader import StoreReader
from kvtier.tiers.ssd.admin.verify_report import Damage, DamageReport
from kvtier.tiers.ssd.format.catalog_pages import CatalogFormat
from kvtier.tiers.ssd.format.superblock import LEDGER_OFFSETS, SUPERBLOCK_OFFSETS, Superblock
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.store.meter import WriteMeter

_PAUSES_S = 0.01, 0.05, 0.2
_BY_INTACT_RULES = Damage.RULES, Damage.RULES_COPY, None


def verify_store(path: Path) -> dict[str, Any]:
    with survey.opened(path) as (layout, file, device):
        locks.join(file, path)  # as one of the store's users, so that no resize can start
        reader, report = StoreReader(file, layout), DamageReport()
        if Superblock.decode(_superblocks(reader), path) != layout:
            raise KVTierError(f"The store at {path} has just been replaced or resized. Try again.")
        in_use = reader.is_in_use
        report.add(Damage.TRUNCATED, count=max(layout.file_bytes - file.seek(0, os.SEEK_END), 0))
        asyncio.run(_check(reader, file, report, on_device=device is not None))
        return survey.describe(path, layout) | {"in_use": in_use} | report.as_json()


async def _check(reader: StoreReader, file: io.FileIO, report: DamageReport, *, on_device: bool) -> None:
    in_header = [kind for kind, _, _ in sorted(await _persistent(reader, partial(_header_flaws, reader)))]
    for kind in in_header:
        report.add(kind)
    if Damage.RULES in in_header:
        return  # without the rules, erased payloads cannot be told from damaged ones
    with closing(ThreadDrive(file)) as drive:
        pages = IndexPages(drive, reader.layout, WriteMeter())
        for segment in range(reader.layout.segments):
            flaws = await _persistent(reader, partial(index_flaws, reader, pages, segment, on_device=on_device))
            for kind, count in sorted(Counter(kind for kind, _, _ in flaws).items()):
                report.add(kind, segment, count)
        await check_payloads(reader, pages, report)


async def _persistent(reader: StoreReader, find: Callable[[], Awaitable[Flaws]]) -> Flaws:
    """Return the flaws that repeated reads all find. A single read may see part of a write that is in flight."""
    flaws = await find()
    for pause_s in _PAUSES_S:
        if flaws:
            await asyncio.sleep(pause_s if reader.is_in_use else 0)
            flaws &= await find()
    return flaws


async def _header_flaws(reader: StoreReader) -> Flaws:
    kinds = [_ledger_damage(reader), _BY_INTACT_RULES[reader.load_rules()]]
    if not all(_is_superblock(page, reader.layout) for page in _superblocks(reader)):
        kinds.append(Damage.SUPERBLOCK)
    if not all(map(CatalogFormat(reader.layout, None).is_intact_or_unused, survey.catalog_copies(reader.read))):
        kinds.append(Damage.CATALOG)
    return {(kind, 0, 0) for kind in kinds if kind}


def _superblocks(reader: StoreReader) -> list[bytes]:
    return [reader.read(offset, PAGE_BYTES) or b"" for offset in SUPERBLOCK_OFFSETS]


def _is_superblock(page: bytes, layout: Superblock) -> bool:
    """Whether a page is a superblock of this store. Its size may differ, if a resize was interrupted."""
    with suppress(KVTierError):
        return Superblock.decode([page], "").store_id == layout.store_id
    return False


def _ledger_damage(reader: StoreReader) -> Damage | None:
    pages = [reader.read(offset, PAGE_BYTES) or b"" for offset in LEDGER_OFFSETS]
    sequences = [found[0] for page in pages if (found := reader.layout.decode_ledger(page))]
    unwritten = pages.count(bytes(PAGE_BYTES)) if max(sequences, default=0) < len(pages) else 0
    if len(sequences) + unwritten == len(pages):
        return None
    return Damage.LEDGER_COPY if sequences else Damage.LEDGER
