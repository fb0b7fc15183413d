"""A custom loop publishes vLLM's stream of KV events, with no vLLM installed."""

import json
import sys

import pytest

import kvtier
from kvtier.integrations.routers import EventPublisher, stream
from tests.support.blocks import MIB, chain, payloads

pytest.importorskip("zmq")
pytest.importorskip("msgspec")

from tests.support.event_stream import listening, replayed

A = chain("a", 3)
TOKENS = [[1, 2], [3, 4], [5, 2**32 - 1]]
NOTES = [json.dumps({"tokens": own}).encode() for own in TOKENS]


@pytest.fixture
def endpoint(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(stream, "_START_S", 0.5)
    return f"ipc://{tmp_path_factory.mktemp('zmq')}/events"


def block_cache(store, **settings):
    return kvtier.BlockingBlockCache(
        "test", kvtier.Settings(ssd={"path": store, "capacity": 16 * MIB}, **settings), note_bytes=100
    )


def test_a_block_cache_announces_its_tiers_and_after_a_restart_its_flash(store, endpoint):
    with block_cache(store, host={"capacity": MIB}) as cache, listening(endpoint, bind=True) as router:
        with EventPublisher(cache, endpoint, connect=True, topic="kv@pod@model"):
            for tenant in "acme", None:
                cache.put(A, payloads(A), notes=NOTES, tenant=tenant)
            cache.put(A[2:], payloads(A[2:]), notes=NOTES[2:], prefix=A[:2], part="state")
            router.until(lambda: len(router.held("STORAGE")) == len(router.held("CPU")) == 6)
            cache.purge(prefix=A)
            router.until(lambda: len(router.held("STORAGE")) == len(router.held("CPU")) == 3)
        before = router.held("STORAGE")
        assert [message[:2] for message in router.messages] == [
            [b"kv@pod@model", number.to_bytes(8)] for number in range(len(router.messages))
        ]
    assert [(said.tokens, said.extra_keys) for said in before.values()] == [
        *zip(TOKENS, [["acme"], None, None], strict=True)
    ]
    assert [said.parent for said in before.values()] == [None, *[block_hash for _, block_hash in before][:2]]
    with (
        block_cache(store) as cache,
        EventPublisher(cache, endpoint, replay_endpoint=f"{endpoint}-replay"),
        listening(endpoint) as router,
    ):
        router.until(lambda: router.held("STORAGE") == before)
        assert not router.orphans
        assert replayed(f"{endpoint}-replay", 0) == router.messages
        assert replayed(f"{endpoint}-replay", len(router.messages)) == []


def test_a_kv_cache_announces_tokens_adapter_media_and_output(endpoint):
    import torch

    spec = kvtier.KVSpec(model="m", layers=1, kv_heads=1, head_dim=4, dtype="float32")
    settings, kv = kvtier.Settings(chunk_tokens=4, host={"capacity": MIB}), torch.randn(spec.shape(12))
    names = {"tenant": "acme", "adapter": "sql", "media": {5: "image"}}
    with (
        kvtier.BlockingKVCache(spec, settings) as cache,
        listening(endpoint, bind=True) as router,
    ):
        cache.put([7] * 4, kv)
        with EventPublisher(cache, endpoint, connect=True):
            with cache.request(list(range(9)), **names) as request:
                request.put(kv)
                request.extend([9, 10, 11, 12])
                request.put(kv, start=8)
            router.until(lambda: len(router.held("CPU")) == 3)
            assert [(said.tokens, said.lora_name, said.extra_keys) for said in router.held("CPU").values()] == [
                ([0, 1, 2, 3], "sql", ["sql", "acme"]),
                ([4, 5, 6, 7], "sql", ["sql", ["image", 1]]),
                ([8, 9, 10, 11], "sql", ["sql"]),
            ]
            assert cache.find([7] * 4) == 4
            cache.purge(tenant="acme")
            router.until(lambda: [said.tokens for said in router.held("CPU").values()] == [[7] * 4])
            assert not router.orphans


def test_a_block_with_a_malformed_note_is_left_out_with_a_warning(store, endpoint, caplog):
    notes = [b"", b"[1]", b'{"tokens": []}', b'{"tokens": [-1]}', b'{"tokens": ["a"]}', b"\xff", NOTES[0]]
    with (
        block_cache(store) as cache,
        listening(endpoint, bind=True) as router,
        EventPublisher(cache, endpoint, connect=True),
    ):
        cache.put(keys := chain("b", len(notes)), payloads(keys), notes=notes, chained=False)
        router.until(lambda: router.blocks)
    assert [said.tokens for said in router.blocks.values()] == TOKENS[:1]
    assert caplog.text.count("note is not JSON") == 1


def test_misuse_names_its_cause(store, endpoint, monkeypatch):
    with kvtier.BlockingBlockCache("test") as plain, pytest.raises(kvtier.KVTierError, match="note_bytes"):
        EventPublisher(plain, endpoint)
    with block_cache(store) as cache:
        for arguments, cause in (
            ((cache, "nonsense"), "Cannot bind 'nonsense'"),
            ((cache, 1), "text"),
            ((1, ""), "cache"),
        ):
            with pytest.raises(kvtier.KVTierError, match=cause):
                EventPublisher(*arguments)
        monkeypatch.setitem(sys.modules, "zmq", None)
        with pytest.raises(kvtier.KVTierError, match=r"kvtier\[routers\]"):
            EventPublisher(cache, endpoint)
