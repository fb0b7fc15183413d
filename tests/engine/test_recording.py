"""A cache's recording has a line for each request, replays as it ran, and is never in the cache's way."""

import asyncio
import errno
import json
import os
import random
import threading
from contextlib import ExitStack

import pydantic
import pytest
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.engine.recording import file, journal, recorder
from kvtier.eviction import POLICIES
from kvtier.integrations.sglang import pages
from kvtier.keys import NO_KEY, block_keys
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.reader import load
from tests.support import processes, tensors
from tests.support.blocks import KIB, chain, empties, get, open_cache, payloads, put, ssd_cache, until
from tests.support.fake_time import on_fake_time

SIZE, CHUNK, ROOM = 4 * KIB, 16, 40


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def recording(path, max_size="1GiB", chunk_tokens=CHUNK):
    trace = {"path": path, "max_size": max_size}
    return open_cache(host={"capacity": ROOM * SIZE}, chunk_tokens=chunk_tokens, eviction="lru", trace=trace)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def lengths(path):
    return [(row["input_length"], row["output_length"]) for row in rows(path)]


def replayed(path, room=ROOM):
    return replay(load(path), SimCache([SimMemory(room, POLICIES["lru"])]))[:, 0].tolist()


def turns(count=80, answer_blocks=0):
    """Yield the prompts and answers of conversations under two system prompts. Some prompts come twice."""
    chance, chats = random.Random(0), {}
    for number in range(count):
        seat = chance.randrange(7)
        if seat not in chats or len(chats[seat]) > 14:
            chats[seat] = chain(f"system {seat % 2}", 2)
        prompt = chats[seat] + chain(f"message {number}", chance.randint(bool(answer_blocks), 4))
        chats[seat] = prompt + (answer := chain(f"answer {number}", answer_blocks))
        yield prompt, answer


async def get_then_put(cache, keys):
    hit = await get(cache, keys, SIZE)
    await put(cache, keys, SIZE)
    return hit.blocks


async def only_what_is_needed(cache, keys):
    if held := cache.lookup(keys):
        await get(cache, keys[:held], SIZE)
    if held < len(keys):
        await put(cache, keys[held:], SIZE, prefix=keys[:held])
    return held


async def in_batches(cache, keys):
    held = 0
    while held < len(keys):
        held += (hit := await get(cache, keys[held : held + 3], SIZE)).blocks
        if hit.reason:
            break
    for at in range(held, len(keys), 2):
        await put(cache, keys[at : at + 2], SIZE, prefix=keys[:at], more=at + 2 < len(keys))
    return held


async def as_a_request(cache, keys):
    async with cache.request(keys) as request:
        hit = await request.get(empties(len(keys), SIZE))
        await request.put(payloads(keys[hit.blocks :], SIZE), start=hit.blocks)
    return hit.blocks


@pytest.mark.parametrize("serve", [get_then_put, only_what_is_needed, in_batches, as_a_request])
async def test_a_recording_replays_with_the_hits_that_each_request_had(path, serve):
    prompts = [prompt for prompt, _ in turns()]
    async with recording(path) as cache:
        hits = [await serve(cache, keys) for keys in prompts]
    assert lengths(path) == [(len(keys) * CHUNK, 0) for keys in prompts]
    assert replayed(path) == hits != replayed(path, 10 * ROOM)


@pytest.mark.parametrize("announced", [False, True])
async def test_decode_blocks_are_output_that_the_next_turn_hits(path, announced):
    hits, expected = [], []
    async with recording(path) as cache:
        for prompt, answer in turns(answer_blocks=2):
            expected.append((len(prompt) * CHUNK, 2 * CHUNK))
            if announced:
                async with cache.request(prompt) as request:
                    hits.append((await request.get(empties(len(prompt), SIZE))).blocks)
                    await request.extend(answer)
                    await request.put(payloads(prompt + answer, SIZE))
            else:
                hits.append(await get_then_put(cache, prompt))
                for at in range(2):
                    await put(cache, answer[at : at + 1], SIZE, prefix=prompt + answer[:at], phase="decode")
    assert lengths(path) == expected
    assert replayed(path) == hits


async def test_requests_that_overlap_keep_a_line_each(path):
    document = chain("document", 3)
    prompts = [document + chain(name, 2) for name in "aab"] + [document]
    async with recording(path) as cache:
        await asyncio.gather(*(get(cache, keys, SIZE) for keys in prompts))
        await asyncio.gather(*(put(cache, keys, SIZE) for keys in prompts))
        for at, keys in enumerate(prompts):
            await put(cache, chain(f"answer {at}", 1), SIZE, prefix=keys, phase="decode")
    assert lengths(path) == [(len(keys) * CHUNK, CHUNK) for keys in prompts]


async def test_each_unchained_key_is_a_request(path):
    hits, chance = [], random.Random(0)
    async with recording(path) as cache:
        for _ in range(40):
            keys = chance.sample(chain("loose", 30), 3)
            hits += (await get(cache, keys, SIZE, chained=False)).each
            await put(cache, keys, SIZE, chained=False)
    assert replayed(path) == hits


async def test_tokens_are_counted_whole_whatever_is_loaded_or_stored(path):
    spec, tokens = tensors.spec(), list(range(200))
    kv = tensors.random_kv(spec, 200)
    async with tensors.open_cache(spec, trace={"path": path}) as cache:
        hits = [await cache.get(tokens[:70])]
        await cache.put(tokens[:70], kv[:, :, :32])
        await cache.put(tokens[:70], kv, start=32)
        await cache.put(tokens[:100], kv, start=70, phase="decode")
        hits.append(await cache.get(tokens[:130], kv.clone(), start=32))
        await cache.get(tokens[:150], kv[:, :, :32].clone())
        hits.append(await cache.get(tokens[:150], kv.clone(), start=32))
        hits.append(await cache.get(tokens[1:6]))
        await cache.put(tokens[1:6], kv)
        await cache.put(tokens[1:41], kv, phase="decode")
        async with cache.request(tokens[1:51]) as request:
            hits.append(await request.get())
            await request.extend([7, 7, 7])
    assert lengths(path) == [(70, 30), (130, 0), (150, 0), (5, 35), (50, 3)]
    assert [hit.tokens // tensors.CHUNK for hit in hits] == [0, 6, 6, 0, 2]
    assert replayed(path) == [0, 6, 8, 0, 2]  # a replay also puts the prompt of 130, which this caller did not


async def test_calls_in_any_order_leave_a_readable_trace_and_nothing_in_memory(path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_KEYS", 30)
    chance, requests = random.Random(0), []
    async with recording(path) as cache:
        kept = cache._engine.journal()
        for _ in range(600):
            keys = chance.sample(chain("any", 9), chance.randrange(6))  # not even a tree
            at, phase = chance.randint(0, len(keys)), chance.choice(["prefill", "decode"])
            match chance.randrange(5):
                case 0:
                    await get(cache, keys + keys[:at], SIZE, chained=bool(at))
                case 1 | 2:
                    await put(cache, keys[at:], SIZE, prefix=keys[:at], phase=phase)
                case 3:
                    requests.append(cache.request(keys))
                case 4 if requests:
                    requests.pop(chance.randrange(len(requests))).close()
    assert (kept._open, kept._by_key, kept._by_tail, kept._key_count) == ({}, {}, {}, 0)
    assert all(len(row["hash_ids"]) * CHUNK == row["input_length"] for row in rows(path))
    assert len(load(path)) == len(rows(path)) > 200


async def test_ids_are_salted_and_the_files_are_private(path, tmp_path):
    keys, paths = chain("secret", 4), (path, tmp_path / "other.jsonl")
    path.touch(0o644)
    for each in paths:
        async with recording(each) as cache:
            await get(cache, keys, SIZE)
            await get(cache, keys, SIZE, tenant="acme")
    ids = [block for each in paths for row in rows(each) for block in row["hash_ids"]]
    assert len(set(ids)) == 16 and max(ids) < 2**53
    for row in rows(path):
        assert row.keys() == {"block_tokens", "timestamp", "input_length", "output_length", "hash_ids"}
    unsalted = {int.from_bytes(key[:8], "little") >> 11 for key in block_keys(cache._namespace, NO_KEY, keys)}
    assert unsalted.isdisjoint(ids)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 4


@pytest.mark.parametrize("cut_bytes", [0, 1, 9])
async def test_a_restart_carries_on_with_the_same_ids_after_the_last_whole_line(path, store, cut_bytes):
    async with ssd_cache(store, trace={"path": path}) as cache:
        await get_then_put(cache, chain("a", 3))
        await get_then_put(cache, chain("b", 2))
    os.truncate(path, path.stat().st_size - cut_bytes)
    async with ssd_cache(store, trace={"path": path}) as cache:
        assert await get_then_put(cache, chain("a", 4)) == 3
    assert replayed(path) == ([0, 0, 3] if cut_bytes < 2 else [0, 3])


@pytest.mark.slow
def test_processes_that_start_together_share_one_file_and_one_salt(path):
    code = """
        from kvtier.engine.recording import journal, recorder
        journal.MOST_LINES = recorder._BATCH_BYTES = 1
        print(flush=True); input()
        with kvtier.BlockingBlockCache("test", kvtier.Settings(host={"capacity": "1MiB"})) as cache:
            for _ in range(200):
                cache.get(chain("same", 5), empties(5))
    """
    with ExitStack() as stack:
        code = f"\n        os.environ['KVTIER_TRACE_PATH'] = sys.argv[1]{code}"
        running = [stack.enter_context(processes.started(code, path)) for _ in range(2)]
        assert all(process.stdout.readline() for process in running)
        for process in running:
            process.stdin.write("\n")
        assert [process.wait(30) for process in running] == [0, 0]
    assert (len(trace := load(path)), trace.unique_blocks) == (400, 5)


@on_fake_time
async def test_a_line_is_written_once_it_has_been_idle_and_a_running_request_waits(path, fake):
    async with recording(path) as cache, cache.request(chain("slow", 1)) as request:
        for _ in range(100):
            await get(cache, chain("a", 2), SIZE)
        await asyncio.sleep(journal.IDLE_S - 2)
        assert not rows(path)
        await asyncio.sleep(4)
        assert lengths(path) == [(2 * CHUNK, 0)] * 100
        await put(cache, chain("answer", 1), SIZE, prefix=chain("a", 2), phase="decode")
        await request.extend(chain("output", 3))
        await get(cache, chain("b", 1), SIZE)
    assert lengths(path)[100:] == [(CHUNK, 3 * CHUNK), (CHUNK, 0)]
    assert load(path).arrival_s[-1] == pytest.approx(journal.IDLE_S + 2, abs=0.01)


@pytest.mark.parametrize(("limit", "max_lines"), [("MAX_LINES", 20), ("MAX_KEYS", 5)])
async def test_few_lines_are_kept_open_and_none_is_lost(path, monkeypatch, limit, max_lines):
    monkeypatch.setattr(journal, limit, 20)
    async with recording(path) as cache, cache.request(chain("slow", 1)) as request:
        for number in range(100):
            await get_then_put(cache, chain(number, 4))
        kept = cache._engine.journal()
        assert (len(kept._open), len(kept._by_tail), len(kept._by_key)) == (max_lines, max_lines, 4 * max_lines)
        await request.extend(chain("output", 1))
    assert sorted(lengths(path)) == [(CHUNK, CHUNK)] + [(4 * CHUNK, 0)] * 100


@pytest.fixture
def eager(monkeypatch):
    """Each line goes to the writer as soon as the next begins."""
    monkeypatch.setattr(journal, "MAX_LINES", 1)
    monkeypatch.setattr(recorder, "_BATCH_BYTES", 1)


@pytest.mark.parametrize("cause", ["trace.max_size", "No space left"])
async def test_a_full_file_or_disk_stops_recording_with_one_warning(path, monkeypatch, caplog, eager, cause):
    write = os.write

    def on_a_small_disk(descriptor, data):
        if not data.startswith(b"{") and not data.endswith(b"}\n"):
            return write(descriptor, data)
        if not (room_bytes := 4 * KIB - os.fstat(descriptor).st_size):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:room_bytes])

    monkeypatch.setattr(os, "write", on_a_small_disk)
    async with recording(path, "4KiB" if cause == "trace.max_size" else "1GiB") as cache:
        hits = [await get_then_put(cache, chain("a", 3)) for _ in range(100)]
        await until(lambda: cache._engine.journal() is None)
        hits.append(await get_then_put(cache, chain("a", 3)))
    assert hits == [0] + [3] * 100
    assert 3.8 * KIB < path.stat().st_size <= 4 * KIB and replayed(path) == hits[: len(rows(path))]
    assert [cause in message for message in caplog.messages if "Recording" in message] == [True]


async def test_a_disk_that_hangs_holds_up_neither_calls_nor_close(path, monkeypatch, caplog, eager):
    mended = threading.Event()
    monkeypatch.setattr(file.TraceFile, "append", lambda *_: mended.wait())
    monkeypatch.setattr(recorder, "_MAX_BACKLOG_BYTES", KIB)
    monkeypatch.setattr(recorder, "_CLOSE_TIMEOUT_S", 0.01)
    async with recording(path) as cache:
        assert [await get_then_put(cache, chain("a", 3)) for _ in range(30)] == [0] + [3] * 29
    mended.set()
    assert ["does not keep up" in message for message in caplog.messages if "Recording" in message] == [True]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing/trace", "its directory"),
        ("notes/trace", "directory"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("notes", "not empty, nor a recording"),
        ("trace.jsonl", f"with chunk_tokens = {CHUNK}"),
    ],
)
async def test_an_unusable_path_fails_the_open_and_the_doctor_and_changes_nothing(path, tmp_path, name, cause):
    async with recording(path, chunk_tokens=160) as cache:
        await get(cache, chain("a", 1))
    (tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    before = {each: (each.stat().st_size, each.stat().st_mode) for each in tmp_path.iterdir()}
    with pytest.raises(kvtier.KVTierError, match=f"{cause}.*trace.path"):
        await recording(tmp_path / name).open()
    variables = {"KVTIER_TRACE_PATH": str(tmp_path / name), "KVTIER_CHUNK_TOKENS": str(CHUNK)}
    examined = CliRunner().invoke(main, ["doctor"], env=variables)
    assert examined.exit_code == 1 and cause in examined.stdout
    assert {each: (each.stat().st_size, each.stat().st_mode) for each in tmp_path.iterdir()} == before


def test_the_doctor_passes_a_good_path_and_makes_no_file(path):
    examined = CliRunner().invoke(main, ["doctor"], env={"KVTIER_TRACE_PATH": str(path)})
    assert examined.exit_code == 0 and str(path) in examined.stdout and not list(path.parent.iterdir())


def test_a_recording_is_kept_out_of_the_store(store):
    with pytest.raises(pydantic.ValidationError, match=r"outside ssd\.path"):
        kvtier.Settings(ssd={"path": store}, trace={"path": store / "trace"})


def test_sglangs_lookups_and_writes_of_one_prompt_are_one_line(path):
    def store(keys, start, stop, decode_pages=0, **facts):
        names = [key.decode() for key in keys]
        span = pages.PageSpan(kv, names[start:stop], payloads(keys[start:stop], SIZE), names[:start], **facts)
        pages.store([span], tenant=None, decode_pages=decode_pages, prompt_pages=stop, admit=True)

    settings = kvtier.Settings(host={"capacity": ROOM * SIZE}, chunk_tokens=CHUNK, eviction="lru", trace={"path": path})
    hits, expected = [], []
    with pages.open_cache(b"model", settings) as cache:
        kv = cache.scoped(kvtier.digest({"pool": "kv"}))
        for prompt, answer in turns(answer_blocks=1):
            whole = prompt + answer
            kv.report_lookup(prompt[:2], held := kv.find(prompt[:2]))
            if held == 2:
                kv.report_lookup(prompt[2:], found := kv.find(prompt[2:]), prefix=prompt[:2])
                held += found
            if held:
                span = pages.PageSpan(kv, [key.decode() for key in prompt[:held]], empties(held, SIZE))
                assert pages.load([span], 10**5) == [[True] * held]
            for at in range(held, len(whole), 3):
                store(whole, at, at + 3, decode_pages=at + 3 >= len(whole))
            hits.append(held)
            expected.append((len(prompt) * CHUNK, CHUNK))
        store(chain("state", 1), 0, 1, is_kv=False)
    assert lengths(path) == expected
    assert replayed(path) == hits
