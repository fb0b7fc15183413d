"""What a server held in format 1 stays readable. `python -m tests.frozen.test_shared_format_1` made the file."""

import asyncio
import json
import lzma
import tempfile
from pathlib import Path

import pytest

from tests.support.blocks import chain, get
from tests.support.valkey import Valkey
from tests.tiers.shared.fleet import node, shared_by

pytestmark = pytest.mark.valkey

FROZEN = Path(__file__).with_name("shared-format-1.json.xz")
KEPT, PURGED = chain("kept", 2), chain("purged", 2)
SIZES = {"plain": 300_000, "encrypted": 500}


def fleet(server, prefix, directory):
    (key_file := directory / "key").write_text("f1" * 32)
    return node(server, host=0, shared={"prefix": prefix, "key_file": key_file if prefix == "encrypted" else None})


def dump(server):
    def value(name):
        return server("LRANGE", name, 0, -1) if name.endswith(b":purges") else [server("GET", name)]

    return {name.decode(): [part.hex() for part in value(name)] for name in server("KEYS", "*")}


@pytest.mark.parametrize("prefix", SIZES)
@pytest.mark.parametrize("with_its_rule", [True, False])
async def test_its_blocks_hit_and_a_rule_voids_those_that_it_covers(valkey, tmp_path, prefix, with_its_rule):
    for name, parts in json.loads(lzma.decompress(FROZEN.read_bytes())).items():
        valkey("RPUSH" if name.endswith(":purges") else "SET", name, *map(bytes.fromhex, parts[: 1 + with_its_rule]))
    async with fleet(valkey, prefix, tmp_path) as cache:
        assert (await get(cache, KEPT, SIZES[prefix])).blocks == 2
        assert (await get(cache, PURGED, SIZES[prefix], tenant="acme")).blocks == (0 if with_its_rule else 2)


async def make(directory):
    with Valkey(directory) as server:
        frozen = {}
        for prefix, size in SIZES.items():
            async with fleet(server, prefix, directory) as cache:
                await shared_by(cache, KEPT, size)
                await shared_by(cache, PURGED, size, tenant="acme")
                frozen |= dump(server)  # so that the purged blocks are in it too
                await cache.purge(tenant="acme")
        with FROZEN.open("xb") as file:
            file.write(lzma.compress(json.dumps(frozen | dump(server)).encode()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(make(Path(scratch)))
