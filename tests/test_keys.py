import itertools
import struct
from hashlib import sha256

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError, keys
from kvtier.tensors.spec import namespace_digest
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
    found = keys.chain_seed(namespace_digest(spec(), 2), keys.tenant_digest("acme"), "lora", b"\1")
    assert keys.token_keys(found, keys.pack_tokens([0, 1, 2, 3, 4]), 2) == expected
    assert keys.block_keys(namespace, tenant, [b"k"]) == [
        sha256(b"kvtier block" + namespace + tenant + b"k").digest()[:16]
    ]


def test_keys_are_the_same_in_every_process():
    code = """
        from kvtier.keys import *
        print(token_keys(digest({"a": "x", "b": 1}), pack_tokens([1, 2, 3, 4]), 2)[-1].hex())
    """
    here = keys.token_keys(keys.digest({"b": 1, "a": "x"}), keys.pack_tokens([1, 2, 3, 4]), 2)[-1]
    assert {processes.run(code, PYTHONHASHSEED=seed).stdout.strip() for seed in ("1", "2")} == {here.hex()}


@given(st.lists(st.integers(0, 2**32 - 1), min_size=8, max_size=8), st.integers(0, 7), st.integers(0, 31))
def test_a_key_covers_every_token_before_it(tokens, position, bit):
    changed = [token ^ (at == position) << bit for at, token in enumerate(tokens)]
    before, after = (keys.token_keys(b"", keys.pack_tokens(ids), 2) for ids in (tokens, changed))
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


@pytest.mark.parametrize("prompt", [0, 3, 8, 9])
def test_extending_a_prompt_gives_the_keys_of_the_whole(prompt):
    tokens, seed = list(range(40)), bytes(16)
    begun = seed, keys.pack_tokens(tokens[:prompt]), 4
    found, hasher = keys.token_keys(*begun), keys.TokenHasher(*begun)
    for start, stop in itertools.pairwise([prompt, 10, 10, 11, 12, 25, 40]):
        found += hasher.extend(keys.pack_tokens(tokens[start:stop]))
    assert found == keys.token_keys(seed, keys.pack_tokens(tokens), 4)
