"""Any file gives a sound trace or a clear error, in memory that does not grow with what it unpacks to."""

import gzip
import io
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError
from kvtier.tools.traces import fields, reader, records
from tests.support.blocks import MIB
from tests.trust.fuzzing import ODD_VALUES, examples, memory_within, mutated, outcome

FIELDS = ["timestamp", "input_length", "output_length", "hash_ids", "output_hash_ids", "block_tokens", "parent_chat_id"]
SYNTAX = [word.encode() for word in [*'[]{}",:\n\r\0\\\ufeff', "NaN", "1e999", "\\ud800", "9" * 5000, "[" * 5000]]
KEPT = st.sampled_from([None, 1, 2])


def lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


VALID = [{"timestamp": 9 - n, "input_length": 1100, "output_length": 5, "hash_ids": [1, n, "x"]} for n in range(3)]
SAVED = st.builds(
    str.encode,
    st.sampled_from([lines(VALID), json.dumps(VALID, indent=1)]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]),
)
TURN = {"t": 1, "in": 4, "out": 1, "hash_ids": [1, 2]}
OTHER_FORMATS = [
    lines([{"block_size": 2, "requests": [TURN, {"t": 2, "type": "subagent", "requests": [TURN] * 2}]}] * 2).encode(),
    lines([{"timestamp": 1, "input_ids": [1, 2] * 130, "output_ids": [3]}] * 2).encode(),
]
IDS = st.lists(st.integers(0, 2), max_size=4)
REQUESTS = st.fixed_dictionaries(
    {"timestamp": st.integers(0, 3), "input_length": st.sampled_from([0, 1, 2, 3, 1024, 1 << 24]), "hash_ids": IDS},
    optional={"output_hash_ids": IDS},
)


def packed(content):
    return gzip.compress(content, 1, mtime=0)


def read(content, kept=None):
    return reader.read(io.BytesIO(content), "trace", None, kept)


def check(content, kept):
    if (trace := outcome(KVTierError, read, content, kept)) is None:
        return
    assert 0 < len(trace) <= (kept or len(content)) and trace.block_tokens > 0
    assert trace.arrival_s[0] == 0 and np.isfinite(trace.arrival_s).all() and (np.diff(trace.arrival_s) >= 0).all()
    assert [len(chain) for chain in trace.chains()] == trace.lengths.tolist()
    assert set(trace.blocks.tolist()) == set(range(1, trace.unique_blocks + 1))
    assert trace.reusable().min() >= 0 and 0 <= trace.token_share(trace.reusable()) <= 1


@examples(60)
@given(mutated(SAVED, SYNTAX) | st.binary(max_size=40), st.booleans(), KEPT)
def test_garbled_text_gives_a_sound_trace_or_a_clear_error(content, gzipped, kept):
    check(packed(content) if gzipped else content, kept)


@examples(30)
@given(mutated(SAVED.map(packed)), KEPT)
def test_garbled_gzip_gives_a_sound_trace_or_a_clear_error(content, kept):
    check(content, kept)


@examples(50)
@given(
    st.lists(REQUESTS, min_size=1, max_size=4),
    st.sampled_from([None, 1, 2]),
    st.dictionaries(st.sampled_from(FIELDS), ODD_VALUES, max_size=1),
    KEPT,
)
def test_absurd_fields_give_a_sound_trace_or_a_clear_error(requests, block_tokens, odd, kept):
    requests = [request | {"block_tokens": block_tokens} for request in requests]
    check(lines([*requests[:-1], requests[-1] | odd]).encode(), kept)


def test_gzip_that_is_cut_short_anywhere_is_refused():
    content = packed(lines(VALID).encode())
    assert len(read(content)) == 3
    for length in range(len(content)):
        with pytest.raises(KVTierError):
            read(content[:length])


@pytest.mark.parametrize(("start", "filler"), [(b"", b" "), (b'{"a": "', b"x"), (b'{"a": [', b"0,"), (b"", b"\0")])
def test_a_request_that_unpacks_without_end_is_refused_at_the_limit(monkeypatch, start, filler):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1 << 17)
    content = packed(start) + packed(filler * MIB) * 1024
    with memory_within(), pytest.raises(KVTierError, match=r"limit|binary"):
        read(content)


@pytest.mark.parametrize("kept", [None, 100])
def test_long_ids_are_told_apart_but_not_kept(kept):
    requests = [{"input_length": 512, "hash_ids": ["x" * 100_000 + f"\ud800{n % 60}"]} for n in range(64)]
    content = lines(requests).encode()
    with memory_within():
        assert read(content, kept).unique_blocks == 60


@pytest.mark.parametrize("kept", [None, 1000])
def test_too_many_blocks_are_refused_before_they_are_all_in_memory(monkeypatch, kept):
    monkeypatch.setattr(reader, "MAX_BLOCKS", 5000)
    content = packed(lines([{"input_length": 512 * 1000, "hash_ids": [0] * 1000}]).encode()) * 1000
    with memory_within(), pytest.raises(KVTierError, match="over the limit"):
        read(content, kept)


@pytest.mark.parametrize("kept", [None, 200])
def test_a_distinct_block_takes_a_few_bytes(kept):
    content = packed(lines({"input_length": 512 * 2000, "hash_ids": [n] * 2000} for n in range(200)).encode())
    with memory_within(400_000 * 50):
        assert read(content, kept).unique_blocks == 400_000


@pytest.mark.parametrize("filler", [json.dumps(TURN | {"hash_ids": [0] * 999}), '{"requests": [', " "], ids=len)
def test_a_conversation_that_unpacks_without_end_is_refused(monkeypatch, filler):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1 << 17)
    monkeypatch.setattr(reader, "MAX_BLOCKS", 100_000)
    content = packed(b'{"block_size": 64, "requests": [') + packed(filler.encode() * (MIB // len(filler))) * 1024
    with memory_within(), pytest.raises(KVTierError, match=r"limit|nested"):
        read(content)


@examples(50)
@given(mutated(st.sampled_from(OTHER_FORMATS), SYNTAX), st.sampled_from([60, 1 << 24]), KEPT)
def test_garbled_tokens_and_conversations_give_a_sound_trace_or_a_clear_error(content, max_characters, kept):
    with mock.patch.object(records, "MAX_RECORD_CHARACTERS", max_characters):
        check(content, kept)


def test_ids_beyond_the_prompt_are_not_kept():
    content = packed(lines([{"input_length": 0, "hash_ids": [0] * 5000}]).encode()) * 40
    with memory_within(MIB):
        assert len(read(content, 40)) == 40


@examples(20)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.integers(1, 9))
def test_the_requests_that_are_kept_are_the_start_of_the_whole_trace(times, kept):
    content = lines({"timestamp": time, "input_length": n, "hash_ids": []} for n, time in enumerate(times)).encode()
    assert read(content, kept).input_tokens.tolist() == read(content).input_tokens.tolist()[:kept]


def test_control_a_timestamp_that_is_not_checked_is_found(monkeypatch):
    monkeypatch.setattr(fields, "_number", lambda record, name, *limits: float(record[name]))
    with pytest.raises(AssertionError):
        check(lines([*VALID, VALID[0] | {"timestamp": "nan"}]).encode(), None)


def test_control_long_ids_that_are_kept_are_found(monkeypatch):
    pack, kept = fields.pack, []
    monkeypatch.setattr(fields, "pack", lambda ids: kept.append(ids) or pack(ids))
    with pytest.raises(AssertionError, match="it took"):
        test_long_ids_are_told_apart_but_not_kept(None)
