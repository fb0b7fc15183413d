"""Running `kvtier store`, and looking at what it leaves."""

import asyncio
import json

from click.testing import CliRunner

from kvtier.cli import main
from kvtier.tiers.ssd.format.superblock import Superblock

KEY, OTHER_KEY = "3f" * 32, "c4" * 32


async def store_command(*arguments, **options):
    invoke = CliRunner().invoke
    return await asyncio.to_thread(invoke, main, ["store", *map(str, arguments)], catch_exceptions=False, **options)


async def store_json(*arguments):
    result = await store_command(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def layout_of(store):
    with (store / "kvtier.store").open("rb") as file:
        return Superblock.decode([file.read(4096)], store)


def snapshot(store):
    return {path.name: path.read_bytes() for path in store.iterdir()}


def key_file(folder, key=KEY):
    (path := folder / f"key-{key[:2]}").write_text(key + "\n")
    return path
