"""Traces of token ids and of conversations are read, and any other format is told what to bring."""

import io
import json
import random

import pytest

from kvtier import KVTierError
from kvtier.tools.traces import ids, reader, records
from kvtier.tools.traces.trace import TraceBuilder
from tests.tools.traces.test_readers import contents, lines


def read(content, block_tokens=None):
    content = content if isinstance(content, str) else lines(content)
    return contents(reader.read(io.BytesIO(content.encode()), "trace", block_tokens, None))


PROMPTS = [[1, 2, 3, 4, 5], [1, 2, 3, 9], [3, 4, 1, 2], [7]]


@pytest.mark.parametrize(
    ("name", "output", "clock", "start", "step"),
    [
        ("input_tok_ids", {"output_toks": 2, "input_toks": 4}, "arrival_time_ns", 0, 1e9),
        ("prompt_token_ids", {"output_token_ids": [8, 8], "prompt": "Hello"}, "timestamp", 500, 1000),
        ("input_ids", {"completion_tokens": 2, "prompt_tokens": 4}, "arrival_time", 0.5, 1),
        ("prompt", {"output_len": "2"}, "timestamp", 1_700_000_000, 1),
        ("tokens", {"output_tokens": [8, 8]}, "ts", 1_700_000_000 * 10**6, 10**6),
    ],
)
def test_token_ids_are_cut_into_whole_blocks(name, output, clock, start, step):
    rows = [{name: prompt, clock: start + n * step, **output} for n, prompt in enumerate(PROMPTS)]
    assert read(rows, 2) == (2, [0, 1, 2, 3], [5, 4, 4, 1], [2] * 4, [[1, 2], [1, 3], [4, 5], []])


def test_padding_is_no_shared_prefix():
    rows = [{"input_ids": [0, 0, n, n], "attention_mask": [0, 0, 1, 1]} for n in (1, 2)]
    assert read(rows, 2) == (2, [0, 0], [2, 2], [0, 0], [[1], [2]])
    with pytest.raises(KVTierError, match="attention_mask has 1 entries, but input_ids has 2"):
        read([{"input_ids": [1, 2], "attention_mask": [1]}])


@pytest.mark.parametrize(("clock", "note"), [("timestamp_s", ""), ("timestamp", "milliseconds"), ("when", "at once")])
def test_a_time_whose_unit_is_assumed_is_warned_of(caplog, clock, note):
    assert read([{"input_ids": list(range(600)), clock: 5}]) == (256, [0], [600], [0], [[1, 2]])
    assert note in caplog.text and bool(note) == bool(caplog.text)


@pytest.mark.parametrize("ticks", [1, 1000, 10**6])
def test_unix_time_keeps_its_pace_in_any_unit(caplog, ticks):
    rows = [{"timestamp": (1_700_000_000 + n) * ticks, "input_length": 1, "hash_ids": []} for n in range(2)]
    assert read(rows)[1] == [0, 1] and ("Unix time" in caplog.text) == (ticks != 1000)


def turn(t, *hash_ids):
    return {"t": t, "type": "s", "in": 64 * len(hash_ids) + 9, "out": 5, "hash_ids": hash_ids}


def conversation(*requests, **more):
    return {"id": "a", "models": ["m"], "requests": requests, "block_size": 64, **more}


@pytest.mark.parametrize(("scope", "second"), [({}, [3, 4]), ({"hash_id_scope": "global"}, [1, 2])])
def test_conversations_share_ids_only_if_those_are_global(caplog, scope, second):
    assert read([conversation(turn(n, 1, 2), **scope) for n in range(2)])[-1] == [[1, 2], second]
    assert "2 conversations have no start times" in caplog.text


@pytest.mark.parametrize("max_characters", [120, 1 << 24], ids=["streamed", "whole"])
@pytest.mark.parametrize("inner_start", [0, 10], ids=["own clock", "conversation's clock"])
def test_a_sub_agents_requests_join_their_conversation(monkeypatch, inner_start, max_characters):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", max_characters)
    agent = {"t": 10, "type": "subagent", "requests": [turn(inner_start + 1, 1, 7), turn(inner_start + 15, 1, 7, 8)]}
    idle = {"t": 11, "type": "subagent"}
    found = read([conversation(turn(0, 1, 2), agent, idle, turn(20, 1, 2, 3))])
    assert found == (64, [0, 11, 20, 25], [137, 137, 201, 201], [5] * 4, [[1, 2], [1, 3], [1, 2, 4], [1, 3, 5]])


def test_a_conversations_blocks_can_be_merged_but_not_split():
    rows = [conversation(turn(0, 1, 2, 3), turn(1, 1, 2, 3, 4), turn(2, 1, 9))]
    assert read(rows, 128)[-1] == [[1], [1, 2], [3]]
    with pytest.raises(KVTierError, match="--block-tokens must be a multiple"):
        read(rows, 96)


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16,400,50\n", "such as CSV.*trace.path"),
        ('"Timestamp";"Request tokens";"Log Type"\n1;400;API\n', "such as CSV.*trace.path"),
        ("1,400,50\n", "trace.path"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("<!DOCTYPE html>\n<html>", "raw file"),
        ("PAR1\x15\x04\x15\x00", "Parquet.*JSON Lines"),
        (lines([{"timestamp": 0, "input_length": 400, "prompt_tokens": 400}]), "no hash_ids.*trace.path"),
        (json.dumps([{"conversations": [{"value": "x" * 100_000}]}]), "Tokenize.*input_token_ids"),
        (lines([{"prompt": ["Hello", "Goodbye"]}]), "Tokenize"),
        ("x" * 100_000, "trace.path"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_another_format_is_told_briefly_what_to_bring(content, advice):
    with pytest.raises(KVTierError, match=advice) as caught:
        read(content)
    assert len(str(caught.value)) < 400


def test_blocks_are_the_same_exactly_if_their_prefixes_are(monkeypatch):
    monkeypatch.setattr(ids, "_BLOCKS_AT_ONCE", 7)
    choose, builder, numbers = random.Random(0), TraceBuilder(), {}
    chains = [choose.choices([0, 1, -1, 2**64, "a"], k=choose.randrange(10)) for _ in range(500)]
    for at in choose.sample(range(500), 500):
        builder.add(at, 0, 0, chains[at])
    expected = [
        [numbers.setdefault(tuple(chain[: at + 1]), len(numbers) + 1) for at in range(len(chain))] for chain in chains
    ]
    assert contents(builder.build("trace", 1))[-1] == expected
