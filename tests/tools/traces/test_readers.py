"""A trace reads the same however it was saved, and one that cannot be read says where and why."""

import gzip
import io
import json
import lzma
import random

import pytest

from kvtier import KVTierError
from kvtier.tools.traces import reader, records
from kvtier.tools.traces.reader import load
from tests.support import processes

ROWS = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 7, "hash_ids": [5, 6, 7]},
    {"timestamp": 1500, "input_length": 1536, "output_length": 8, "hash_ids": [5, 6, 8]},
    {"timestamp": 3000, "input_length": 100, "output_length": 9, "hash_ids": [9]},
    {"timestamp": 4000, "input_length": 1024, "output_length": 0, "hash_ids": [6, 5]},
]
READ = 512, [0, 0.5, 2, 3], [1100, 1536, 100, 1024], [7, 8, 9, 0], [[1, 2], [1, 2, 3], [], [4, 5]]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def respelt(spell):
    return [{k: list(map(spell, v)) if isinstance(v, list) else spell(v) for k, v in row.items()} for row in ROWS]


def varied(block_tokens, count=40):
    lengths = random.Random(0).sample(range(block_tokens, 40 * block_tokens), count)
    return [{"input_length": tokens, "hash_ids": list(range(-(-tokens // block_tokens)))} for tokens in lengths]


def contents(trace):
    blocks = [trace.blocks[start:stop].tolist() for start, stop in zip(trace.starts, trace.starts[1:], strict=False)]
    columns = trace.arrival_s, trace.input_tokens, trace.output_tokens
    return trace.block_tokens, *(column.tolist() for column in columns), blocks


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = lines(content) if isinstance(content, list) else content
        (path := tmp_path / "my.trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path, **options)

    return read


TEXT = lines(ROWS)
SAVED = {
    "plain": TEXT,
    "no last newline": TEXT.rstrip(),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": "\n \n" + TEXT.replace("\n", "\n\t\n\n"),
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "joined files": b"".join(lines([row]).encode("utf-8-sig") for row in ROWS),
    "gzip": gzip.compress(TEXT.encode()),
    "joined gzips": b"".join(gzip.compress(lines([row]).encode()) for row in ROWS),
    "gzipped utf-16 array": gzip.compress(json.dumps(ROWS, indent=1).encode("utf-16")),
    "extra fields": lines({"chat_id": 1, "x": {"y": ["]", float("nan")]}, **row, "output_ids": [1]} for row in ROWS),
    "latin-1 in an extra field": TEXT.replace("{", '{"user": "Zoë", ').encode("latin-1"),
    "unsorted": lines(ROWS[::-1]),
    "array": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2),
    "pretty objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "floats": lines(respelt(float)),
    "strings": lines(respelt(str)),
    "mixed": lines([respelt(str)[0], respelt(float)[1], *ROWS[2:]]),
    "digests": lines(row | {"hash_ids": [f"ab{block}" for block in row["hash_ids"]]} for row in ROWS),
}


@pytest.mark.parametrize("characters_a_read", [1, 1 << 16])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_trace(read, monkeypatch, way, characters_a_read):
    monkeypatch.setattr(records, "_READ_CHARACTERS", characters_a_read)
    assert contents(read(SAVED[way])) == READ


def test_bailian_counts_seconds_and_its_ids_are_chained(read):
    turn = {"chat_id": 1, "parent_chat_id": -1, "output_length": 5, "type": "text", "turn": 1, "input_length": 50}
    rows = [turn | {"timestamp": 0.25, "hash_ids": [1, 1, 2, 9]}, turn | {"timestamp": 61.5, "hash_ids": [1, 3, 2, 9]}]
    assert contents(read(rows)) == (16, [0, 61.25], [50, 50], [5, 5], [[1, 2, 3], [1, 4, 5]])


@pytest.mark.parametrize("requests", [None, 3])
def test_equal_times_keep_the_files_order(read, requests):
    rows = [{"timestamp": at, "input_length": n, "hash_ids": []} for n, at in enumerate([5, 2, 5, 2, 5])]
    assert read(rows, requests=requests).input_tokens.tolist() == [1, 3, 0, 2, 4][:requests]


def test_a_gzipped_pipe_is_read_even_if_it_starts_with_one_byte():
    code = """
        import gzip, threading
        from kvtier.tools.traces.reader import load
        data, (source, sink) = gzip.compress(sys.argv[1].encode()), os.pipe()
        os.dup2(source, 0); os.write(sink, data[:1])
        threading.Timer(0.05, lambda: (os.write(sink, data[1:]), os.close(sink))).start()
        print(load("-").blocks.tolist(), "torch" in sys.modules)
    """
    assert processes.run(code, TEXT).stdout == "[1, 2, 1, 2, 3, 4, 5] False\n"


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_streamed(indent):
    file = io.BytesIO(json.dumps(ROWS * 2000, indent=indent).encode())
    assert next(iter(records.JsonObjects(file, "trace"))) == ROWS[0]
    assert file.tell() < len(file.getvalue()) / 4


def changed(**fields):
    return json.dumps(ROWS[1] | fields)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hello", 'not valid JSON .*"hello"'),
        (changed()[:-1], "not valid JSON .*on line 5"),
        (changed()[:5], "not valid JSON"),
        ("12", "must be a JSON object, not 12"),
        ("\0\0\0", "binary data"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"a":' + "9" * 5000 + "}", "thousands of digits"),
        ('{"timestamp": 1, "input_length": 1}', "has no hash_ids"),
        ('{"timestamp": 1, "hash_ids": []}', "has no input_length"),
        ('{"input_length": 1, "hash_ids": []}', "has no timestamp"),
        (changed(timestamp=float("nan")), "timestamp must be a number .* not NaN"),
        (changed(timestamp=1.7e18), "timestamp must be a number"),
        (changed(timestamp="\x1b[2Jnoon"), r'not "\\u001b\[2Jnoon"'),
        (changed(input_length=-1), "input_length must be a number from 0 to 16,777,216, not -1"),
        (changed(input_length=10**400), r"not 10+\.\.\."),
        (changed(input_length=True), "not true"),
        (changed(output_length=1.5), "output_length must be a whole number"),
        (changed(hash_ids="1,2"), "hash_ids must be a list"),
        (changed(hash_ids=[1, None]), "whole numbers or text, not null"),
        (changed(hash_ids=[[1]]), "not a list"),
        (changed(hash_ids=[1.2e19]), "lost digits"),
        (changed(block_tokens=256), "block_tokens is 256, but .* 512"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(KVTierError, match=f"my.trace, line 4: .*{cause}"):
        read(f"{lines(ROWS[:2])}\r\n{line}\n{TEXT}")


PACKED = gzip.compress(TEXT.encode() * 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no requests"),
        ("\ufeff\n[]\n", "has no requests"),
        (TEXT[:-9], "line 4: the file ends in the middle"),
        (json.dumps(ROWS)[:-1], "closing ]"),
        (json.dumps([*ROWS, {}]), r"line 1 \(item 5 of the array\): .* no timestamp"),
        (json.dumps([ROWS[0], {}], indent=1), r"line 12 \(item 2"),
        ("[" * 100_000, "nested too deeply"),
        (lines([{"input_length": 1, "hash_ids": []}, *ROWS]), "line 2: .*the first has none"),
        (changed(timestamp=None), "line 1: timestamp must be a number"),
        (PACKED[:-20], "gzip data is damaged or cut short"),
        (PACKED[:-8] + bytes(8), "gzip data is damaged"),
        (PACKED[:12] + bytes(8) + PACKED[20:], "gzip data is damaged"),
        (TEXT.encode("utf-16")[:-1], "text is damaged or cut short"),
        (lzma.compress(TEXT.encode(), preset=0), "packed with xz"),
        (random.Random(0).randbytes(5000), "binary data"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_cause(read, content, cause):
    with pytest.raises(KVTierError, match=f"my.trace.*{cause}"):
        read(content)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (".", {}, "Is a directory"),
        ("missing.jsonl", {}, "missing.jsonl: No such file"),
        ("chat", {}, "write generated:chat"),
        ("generated:chta", {}, "no generator named 'chta'. There are .*chat"),
        ("generated:chat", {"requests": 0}, "requests must be 1 or more"),
        ("generated:short", {"requests": 10**12}, "over the limit"),
        ("generated:long", {"block_tokens": 1}, "over the limit"),
    ],
)
def test_a_bad_source_is_refused(source, options, cause):
    with pytest.raises(KVTierError, match=cause):
        load(source, **options)


def test_a_generator_takes_its_options():
    first, again, other = (load("generated:short", block_tokens=64, requests=9, seed=seed) for seed in (1, 1, 2))
    assert (len(first), first.block_tokens) == (9, 64)
    assert contents(first) == contents(again) != contents(other)


@pytest.mark.parametrize("start", [b'{"hash_ids": "', b""])
def test_reading_stops_at_the_limit_on_a_request(monkeypatch, start):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100_000)
    file = io.BytesIO(start + b" " * 1_000_000)
    with pytest.raises(KVTierError, match="line 1: no request ends within 100,000 characters"):
        reader.read(file, "trace", None, None)
    assert file.tell() < 200_000


@pytest.mark.parametrize("limit", ["MAX_REQUESTS", "MAX_BLOCKS"])
def test_a_trace_over_a_limit_is_refused_and_its_start_is_not(read, monkeypatch, limit):
    monkeypatch.setattr(reader, limit, 2)
    with pytest.raises(KVTierError, match=r"over the limit.*--requests"):
        read(ROWS)
    assert len(read(ROWS, requests=1)) == 1


@pytest.mark.parametrize(
    ("real", "given", "count"), [(16, None, 40), (16, None, 1), (512, 256, 40), (512, 1024, 40), (48, None, 40)]
)
def test_a_clearly_wrong_block_size_is_refused_with_the_right_one(read, caplog, real, given, count):
    with pytest.raises(KVTierError, match=f"--block-tokens {real}\\."):
        read(varied(real, count), block_tokens=given)
    assert read(varied(real, count), block_tokens=real).block_tokens == real and not caplog.text


@pytest.mark.parametrize(
    ("tokens", "ids", "blocks", "warns"),
    [(512, [1], 1, False), (600, [1], 1, False), (4096, [1, 2], 2, True), (512, [1, 2, 3], 1, True), (9, [], 0, False)],
)
def test_a_trace_typed_by_hand_is_read(read, caplog, tokens, ids, blocks, warns):
    trace = read([{"input_length": tokens, "hash_ids": ids}] * 50)
    assert contents(trace) == (512, [0] * 50, [tokens] * 50, [0] * 50, [[1, 2][:blocks]] * 50)
    assert ("one id for each 512 tokens" in caplog.text) == warns


def test_recorded_decode_blocks_are_hit_by_later_prompts_but_not_by_the_same_answer(read):
    turn = {"block_tokens": 4, "input_length": 5, "output_length": 8, "hash_ids": [1], "output_hash_ids": [2, 3]}
    trace = read([turn, turn, {"block_tokens": 4, "input_length": 16, "hash_ids": [1, 2, 3, 4]}])
    assert trace.reusable().tolist() == [0, 1, 3]
