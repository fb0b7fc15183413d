"""How the frozen stores were made: `python -m tests.frozen.make`, with kvtier 0.1.0.

They stand for the stores that users have, so an archive that exists is never made again. A new format gets new ones.
"""

import asyncio
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from kvtier.tiers.ssd.erase.scheduler import EraseScheduler
from tests.frozen import contents
from tests.frozen.calls import get, open_blocks, put, put_prompt, settings_for
from tests.frozen.contents import Blocks
from tests.frozen.reader import Store

_SEGMENT_PAGES = 16


async def fill(store, kind):
    settings = settings_for(store, kind, capacity=contents.CAPACITY_BYTES)
    numbers = iter(range(1000))

    async def pad_until(cache, condition, blocks=None):
        """Put blocks of a page, until the record of `blocks`, or else of the latest, meets the condition."""
        for number in numbers:
            await put(cache, filler := Blocks(f"filler {number}", (1,), tenant=contents.ERASED.tenant))
            if number % 4 == 0 and number > _SEGMENT_PAGES:  # every later segment has more that is wanted
                await get(cache, filler)
            assert await cache.flush()
            reader = Store(store, contents.KEY if kind == "encrypted" else None)
            if condition(reader.extents((blocks or filler).store_keys()[-1])[0]):
                return
        raise AssertionError("the log did not get there")

    async with open_blocks(settings) as cache:
        await put(cache, contents.MOVED)
        await get(cache, contents.MOVED)
        await pad_until(cache, lambda record: record.moves, contents.MOVED)
        await pad_until(cache, lambda record: record.segment_page == _SEGMENT_PAGES - 2)
        for blocks in (contents.SPANNING, contents.ERASED):
            await put(cache, blocks)
        await cache.purge(tenant=contents.ERASED.tenant)
        for blocks in contents.LIVE + contents.VOID:
            await put(cache, blocks)
    for prompt in contents.PROMPTS:
        await put_prompt(settings, prompt)
    # Another user with a time to live would apply it to all the blocks that it finds, so they must not be that old.
    async with open_blocks(settings_for(store, kind, ttl="60s")) as cache:
        await put(cache, contents.EXPIRED)

    with mock.patch.object(EraseScheduler, "erase_purged", mock.AsyncMock(return_value=None)):
        async with open_blocks(settings) as cache:
            await cache.purge(tenant=contents.VOID_TENANT.tenant)
            await cache.namespace(contents.VOID_NAMESPACE.namespace).purge(everything=True)
            await cache.purge(prefix=contents.VOID_PREFIX.names(), prefix_tenant=contents.VOID_PREFIX.tenant)


def main():
    for kind, archive in contents.ARCHIVES.items():
        if archive.exists():
            raise SystemExit(f"{archive} is frozen.")
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(fill(store := Path(directory, "store"), kind))
            with tarfile.open(archive, "x:xz") as tar:
                for path in sorted(store.iterdir()):
                    tar.add(path, path.name)


if __name__ == "__main__":
    main()
