"""Large values to and from a socket, against a scripted server that may answer anything."""

import asyncio
import random
from contextlib import asynccontextmanager

import numpy as np
import pytest
import uvloop
from valkey import exceptions

from kvtier.settings.url import parse_url
from kvtier.tiers.shared.valkey.buffers import WireBuffers
from kvtier.tiers.shared.valkey.connections import Endpoint
from kvtier.tiers.shared.valkey.wire import Fetch
from tests.support.blocks import KIB, MIB, until

A, B = random.Random(0).randbytes(200 * KIB), b"\r\n$-1\r\n" * (10 * KIB)


def bulk(*values):
    return b"".join(b"$-1\r\n" if value is None else b"$%d\r\n%s\r\n" % (len(value), value) for value in values)


WHOLE = b"*2\r\n" + bulk(A, B)


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, 30))


@asynccontextmanager
async def scripted(*parts, heard=None):
    """Answer a fetch with these parts, each in a read of its own. None closes, and an event is waited for."""
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        while line := await reader.readline():
            command = [
                (await reader.readexactly(int((await reader.readline())[1:]) + 2))[:-2] for _ in range(int(line[1:]))
            ]
            if command[0] == b"SET":
                heard.append(command)
            for part in parts if command[0] == b"MGET" else [b"+OK\r\n"]:
                if part is None:
                    return writer.close()
                await part.wait() if isinstance(part, asyncio.Event) else writer.write(part)
                await asyncio.sleep(0.002 * (command[0] == b"MGET"))
        return None

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        address = parse_url(f"valkey://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        try:
            yield (endpoint := Endpoint(address, address.seeds[0], None, 30))
        finally:
            await endpoint.close()
            for writer in writers:
                writer.close()


async def fetch(endpoint, buffers=None):
    return (await endpoint.run([Fetch.of(("MGET", b"a", b"b"), [len(A), len(B)], buffers or WireBuffers())]))[0]


def cut(reply, *places):
    return [reply[start:stop] for start, stop in zip((0, *places), (*places, None), strict=True)]


def test_expected_values_arrive_in_one_buffer_however_the_reply_is_cut(run):
    async def main():
        second = WHOLE.index(A) + len(A)
        async with scripted(*cut(WHOLE, 1, 6, 100, second + 1, second + 5, -2, -1)) as endpoint:
            values = await fetch(endpoint)
            assert list(map(bytes, values)) == [A, B] and values[0].obj is values[1].obj
            assert await endpoint.call("PING") == b"OK"

    run(main())


@pytest.mark.parametrize(
    "values", [[None, B], [A, None], [A, B[:-1]], [A, B + b"!"], [B, A], [A], [A, B, A]], ids=range(7)
)
def test_any_other_reply_is_parsed_as_it_is_and_the_connection_goes_on(run, values):
    async def main():
        async with scripted(*cut(b"*%d\r\n" % len(values) + bulk(*values), 5, -3)) as endpoint:
            assert [await fetch(endpoint), await endpoint.call("PING")] == [values, b"OK"]

    run(main())


def test_an_error_is_a_reply_and_a_truncated_or_malformed_reply_fails(run):
    async def main():
        async with scripted(b"-NOPERM no\r\n") as endpoint:
            assert isinstance(await fetch(endpoint), exceptions.NoPermissionError)
        for reply in b"", WHOLE[:3], WHOLE[:1000], WHOLE[:-1], b"*2\r\n" + bulk(A) + b"?\r\n":
            async with scripted(reply, None) as endpoint:
                with pytest.raises((exceptions.ConnectionError, exceptions.InvalidResponse)):
                    await fetch(endpoint)

    run(main())


def test_bytes_beyond_the_reply_reach_no_other_request(run):
    async def main():
        async with scripted(WHOLE + b"+SURPLUS\r\n") as endpoint:
            assert list(map(bytes, await fetch(endpoint))) == [A, B]
            await until(lambda: endpoint._idle[0].is_stale)
            assert await endpoint.call("PING") == b"OK"

    run(main())


def test_a_cancelled_fetch_gives_its_buffer_back_and_writes_to_it_no_more(run):
    async def main():
        buffers, go_on = WireBuffers(), asyncio.Event()
        (memory := buffers.take(len(WHOLE)).base.obj).fill(0)
        async with scripted(WHOLE[:1000], go_on, WHOLE[1000:]) as endpoint:
            fetching = asyncio.create_task(fetch(endpoint, buffers))
            await until(memory.any)
            assert buffers.take(len(WHOLE)).base.obj is not memory
            fetching.cancel()
            await asyncio.wait([fetching])
            del fetching
            await until(lambda: any(free is memory for free in buffers._free))
            go_on.set()
            await asyncio.sleep(0.02)
            assert not memory[1000:].any()

    run(main())


def test_large_values_are_sent_whole_through_a_socket_that_fills(run):
    async def main():
        data, heard = np.random.default_rng(0).bytes(12 * MIB), []
        values = cut(memoryview(data), 10, 33 * KIB, 33 * KIB, 11 * MIB)
        async with scripted(heard=heard) as endpoint:
            assert await endpoint.run([("SET", b"\r\n$0\r\n", value, "PX", 5) for value in values]) == [b"OK"] * 5
        assert heard == [[b"SET", b"\r\n$0\r\n", value, b"PX", b"5"] for value in values]

    run(main())
