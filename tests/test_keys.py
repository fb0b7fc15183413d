import itertools
import struct
from hashlib import sha256

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError, keys
from kvtier.tensors.layout import BlockLayout
from kvtier.tensors.sides import sides_along
from kvtier.tensors.spec import KVSpec, Part, namespace_digest
from kvtier.token_keys import ChainSeed, TokenHasher
from tests.support import processes
from tests.support.tensors import spec


def documented_digest(**fields):
    """docs/format.md's recipe, written out again."""
    message = b""
    for name in sorted(fields):
        value = fields[name]
        tagged = {bytes: b"b", str: b"s", int: b"i"}[type(value)] + (
            value if type(value) is bytes else f"{value}".encode()
        )
        for part in (name.encode(), tagged):
            message += struct.pack("<Q", len(part)) + part
    return sha256(message).digest()[:16]


def test_keys_follow_the_documented_recipe():
    model = {"model": "org/model", "revision": "a", "layers": 3, "kv_heads": 2, "head_dim": 8, "dtype": "bfloat16"}
    namespace = documented_digest(**model, layout="", tp_rank=0, tp_size=1, pp_rank=0, pp_size=1, chunk_tokens=2)
    tenant = documented_digest(tenant="acme")
    seed = documented_digest(namespace=namespace, tenant=tenant, adapter="lora", **{"media[0]": b"\1"})
    expected = [sha256(b"kvtier chunk" + seed + struct.pack(f"<{n}I", *range(n))).digest()[:16] for n in (2, 4)]
    found = ChainSeed.of(namespace_digest(spec(), 2), keys.tenant_digest("acme"), "lora", b"\1", 2)
    assert found.keys(keys.pack_tokens([0, 1, 2, 3, 4])) == expected
    assert keys.block_keys(namespace, tenant, [b"k"]) == [
        sha256(b"kvtier block" + namespace + tenant + b"k").digest()[:16]
    ]


def test_keys_of_parts_and_of_media_with_positions_follow_the_documented_recipe():
    parts = [Part("b", 2, (3, 4), "uint8", window=8), Part("a", 1, (5,), "float32", state=True)]
    described = [
        documented_digest(name="b", layers=2, shape="3,4", dtype="uint8", every=1, window=8, state=0),
        documented_digest(name="a", layers=1, shape="5", dtype="float32", every=1, state=1),
    ]
    ranks = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "dcp_rank": 1, "dcp_size": 2}
    fields = {"model": "m", "revision": "", "layout": "", **ranks}
    namespace = documented_digest(**fields, parts=b"".join(sorted(described)), chunk_tokens=2)
    assert namespace_digest(KVSpec(**fields, parts=parts), 2) == namespace

    seed = documented_digest(namespace=namespace, tenant=bytes(16))
    first = sha256(b"kvtier chunk" + seed + struct.pack("<2I", 0, 1)).digest()[:16]
    seed = documented_digest(before=first, media=documented_digest(**{"3": "cat"}))
    rest = [sha256(b"kvtier chunk" + seed + struct.pack(f"<{n - 2}I", *range(2, n))).digest()[:16] for n in (4, 6)]
    assert ChainSeed.of(namespace, bytes(16), None, {3: "cat"}, 2).keys(keys.pack_tokens(range(6))) == [first, *rest]

    names = [documented_digest(state=0), documented_digest(window=8)]
    found = [side.at([0]) for side in sides_along(BlockLayout(parts, 2).sides, [first])]
    assert found == [[sha256(b"kvtier side" + name + first).digest()[:16]] for name in names]


def test_keys_are_the_same_in_every_process():
    code = """
        from kvtier.keys import *
        from kvtier.token_keys import ChainSeed
        print(ChainSeed(digest({"a": "x", "b": 1}), {}, 2).keys(pack_tokens([1, 2, 3, 4]))[-1].hex())
    """
    here = ChainSeed(keys.digest({"b": 1, "a": "x"}), {}, 2).keys(keys.pack_tokens([1, 2, 3, 4]))[-1]
    assert {processes.run(code, PYTHONHASHSEED=seed).stdout.strip() for seed in ("1", "2")} == {here.hex()}


@given(st.lists(st.integers(0, 2**32 - 1), min_size=8, max_size=8), st.integers(0, 7), st.integers(0, 31))
def test_a_key_covers_every_token_before_it(tokens, position, bit):
    changed = [token ^ (at == position) << bit for at, token in enumerate(tokens)]
    before, after = (ChainSeed(b"", {}, 2).keys(keys.pack_tokens(ids)) for ids in (tokens, changed))
    assert [left == right for left, right in zip(before, after, strict=True)] == [n < position // 2 for n in range(4)]


@given(st.text(min_size=1))
def test_moving_text_between_fields_changes_the_digest(text):
    cuts = range(len(text) + 1)
    assert len({keys.digest({"a": text[:cut], "b": text[cut:]}) for cut in cuts}) == len(cuts)


@pytest.mark.parametrize("form", [tuple, np.array, np.uint16, torch.tensor, lambda ids: [np.int64(n) for n in ids]])
def test_tokens_are_the_same_in_any_container(form):
    assert keys.pack_tokens(form([5, 0, 40_000])) == keys.pack_tokens([5, 0, 40_000])


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([1, -2], r"tokens\[1\] is -2, which is negative"),
        (np.array([1, -2]), "negative"),
        (torch.tensor([-1]), "negative"),
        ([2**32], "above the largest"),
        ([1, 2.0], r"tokens\[1\] is a float"),
        (torch.ones(2), "integers, not float32"),
        ([True, False], "bool"),
        (torch.ones(1, 2, dtype=torch.int64), r"shape \[1, 2\]"),
        ("text", "not str"),
        (None, "not NoneType"),
    ],
)
def test_bad_tokens_are_refused_with_the_cause(tokens, cause):
    with pytest.raises(KVTierError, match=cause):
        keys.pack_tokens(tokens)


@pytest.mark.parametrize("media", [None, {0: "a"}, {1: "a", 8: "b", 9: "c", 12: "d", 30: "e", 99: "f"}])
@pytest.mark.parametrize("prompt", [0, 3, 8, 9])
def test_extending_a_prompt_gives_the_keys_of_the_whole(prompt, media):
    tokens, seed = list(range(40)), ChainSeed.of(bytes(16), bytes(16), None, media, 4)
    found = seed.keys(begun := keys.pack_tokens(tokens[:prompt]))
    hasher = TokenHasher(seed, begun, found)
    for start, stop in itertools.pairwise([prompt, 10, 10, 11, 12, 25, 40]):
        found += hasher.extend(keys.pack_tokens(tokens[start:stop]))
    assert found == seed.keys(keys.pack_tokens(tokens))
