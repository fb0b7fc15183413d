"""An encrypted store shows no payload, opens with its own key alone, and never shows that key."""

import base64
import hmac
import json
import logging
import os
import sys
import traceback

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import ValidationError
from xxhash import xxh3_64_intdigest

from kvtier import KVTierError
from kvtier.keys import fold_keys
from kvtier.tiers.codec import cipher
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.format.records import EXTENT
from tests.support import processes, tensors
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    chain,
    check,
    empties,
    get,
    on_disk,
    open_tier,
    page_aligned,
    payload,
    payloads,
    put,
    ssd_cache,
    tier,
)
from tests.support.verification import in_python
from tests.trust.fuzzing import Image

KEY, OTHER = b"\xfb\xff\xfe" + payload(b"key", 28) + b"\n", payload(b"other key", 32)
"""The first has the characters in which the two kinds of base64 differ, and ends like a line."""
KEYS = chain("a", 4)
SPELLINGS = {
    "raw": KEY,
    "hex": KEY.hex().encode() + b"\n",
    "hex from Windows": b"\xef\xbb\xbf" + KEY.hex().upper().encode() + b"\r\n",
    "base64": base64.b64encode(KEY) + b"\n",
    "base64 for URLs": base64.urlsafe_b64encode(KEY),
}


@pytest.fixture
def store(tmpfs):
    return tmpfs / "store"


@pytest.fixture
def keyed(monkeypatch):
    monkeypatch.setenv("KVTIER_SSD_KEY", KEY.hex())


@pytest.fixture
async def filled(store, keyed):
    async with ssd_cache(store, MIB) as cache:
        await put(cache, KEYS)
    return store


def image_of(store):
    return Image((store / "kvtier.store").read_bytes())


def extents(store):
    """In the order of their chains: the batches of one put may reach the log in any order."""
    found = [(place, record) for place, record in image_of(store).records().items() if record.kind == EXTENT]
    return dict(sorted(found, key=lambda item: item[1].depth))


def payload_at(image, place, record):
    start = image.layout.data_offset(place[0]) + record.segment_page * 4 * KIB
    return slice(start, start + record.size_bytes)


def files(store):
    return {path.name: path.read_bytes() for path in store.iterdir()}


def shows(text, key=KEY):
    """Whether a part of the key is there, in any spelling."""
    spellings = key.hex(), key.hex().upper(), base64.b64encode(key).decode(), repr(key)[2:-1], key.decode("latin-1")
    return any(whole[at : at + 12] in text for whole in spellings for at in range(len(whole) - 11))


async def refusal(store, match, error=KVTierError, **options):
    with pytest.raises(error, match=match) as caught:
        await ssd_cache(store, MIB, **options).open()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("mode", ["staged", "through RAM", "zero_copy"])
@pytest.mark.parametrize("encrypted", [True, False], ids=["encrypted", "control"])
async def test_no_plaintext_reaches_the_file(tmp_path, monkeypatch, encrypted, mode):
    if encrypted:
        monkeypatch.setenv("KVTIER_SSD_KEY", KEY.hex())
    store, zero_copy = tmp_path / "store", mode == "zero_copy"
    above = {"host": {"capacity": MIB}} if mode == "through RAM" else {}
    sizes = [BLOCK, 100, 300 * KIB + 1, BLOCK]  # the third spans segments, and pieces of a decryption
    plain = [payload(key, size) for key, size in zip(KEYS, sizes, strict=True)]
    async with ssd_cache(store, 4 * MIB, **above) as cache:
        source = page_aligned(plain)
        assert (await cache.put(KEYS[:1], source[:1], zero_copy=zero_copy)).blocks == 1
        assert (await cache.put(KEYS, source, zero_copy=zero_copy)).blocks == 4
        assert list(map(bytes, source)) == plain
    assert on_disk(store, KEYS) == (0 if encrypted else 4)
    async with ssd_cache(store, None, **above) as cache:
        buffers = page_aligned([bytes(size) for size in sizes])
        assert (await cache.get(KEYS[:1], buffers[:1], zero_copy=zero_copy)).by_tier == {"ssd": 1}
        assert bytes(buffers[0]) == plain[0]
        assert (await cache.get(KEYS, buffers, zero_copy=zero_copy)).blocks == 4
        assert list(map(bytes, buffers)) == plain
        assert tier(cache, "ssd")["encrypted"] is encrypted


async def test_a_block_in_pieces_is_decrypted_into_other_pieces(store, keyed):
    whole = payload(b"k", 3 * BLOCK)
    async with ssd_cache(store, MIB) as cache:
        await cache.put([b"k"], [page_aligned([whole[:BLOCK], whole[BLOCK:]])], zero_copy=True)
        pieces = page_aligned([bytes(2 * BLOCK), bytes(BLOCK)])
        await cache.get([b"k"], [pieces], zero_copy=True)
    assert b"".join(pieces) == whole


async def test_a_payload_is_aes_256_gcm_under_a_key_derived_from_the_stores_and_its_name(filled):
    image = image_of(filled)
    store_key, found = hmac.digest(KEY, b"kvtier payloads" + image.layout.store_id, "sha256"), []
    for place, record in extents(filled).items():
        aes = AESGCM(hmac.digest(store_key, record.key, "sha256"))
        found.append(aes.decrypt(record.nonce, bytes(image.raw[payload_at(image, place, record)]) + record.tag, None))
    assert found == payloads(KEYS)


@pytest.mark.parametrize("encrypted", [True, False], ids=["encrypted", "control"])
async def test_a_kv_cache_encrypts_its_chunks(store, monkeypatch, encrypted):
    if encrypted:
        monkeypatch.setenv("KVTIER_SSD_KEY", KEY.hex())
    spec, tokens = tensors.spec(), list(range(3 * tensors.CHUNK))
    kv, ssd = tensors.random_kv(spec, len(tokens)), {"path": store, "capacity": MIB}
    async with tensors.open_cache(spec, ssd=ssd) as cache:
        await cache.put(tokens, kv)
    assert (tensors.bits(kv)[0, 0, 0].numpy().tobytes() in image_of(store).raw) is not encrypted
    async with tensors.open_cache(spec, ssd=ssd) as cache:
        assert tensors.same((await cache.get(tokens)).kv, kv)


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_a_key_is_the_same_in_a_file_or_a_variable_however_it_is_spelt(filled, tmp_path, monkeypatch, spelling):
    (key_file := tmp_path / "key").write_bytes(SPELLINGS[spelling])
    monkeypatch.setenv("KVTIER_SSD_KEY", OTHER.hex())  # the file counts
    async with ssd_cache(filled, None, ssd={"key_file": key_file}) as cache:
        assert (await get(cache, KEYS)).blocks == 4
    monkeypatch.delenv("KVTIER_SSD_KEY")
    monkeypatch.setenv("KVTIER_SSD__KEY", os.fsdecode(SPELLINGS[spelling]))
    async with ssd_cache(filled, None) as cache:
        assert (await get(cache, KEYS)).blocks == 4


@pytest.mark.parametrize("text", ["", KEY.hex()[:-1], KEY.hex() * 2, KEY.hex()[:32], KEY.hex()[:31] + "\n"], ids=len)
async def test_what_is_not_a_key_is_refused_unquoted_and_makes_no_store(store, tmp_path, monkeypatch, text):
    (key_file := tmp_path / "key").write_text(text)
    said = await refusal(store, "ssd.key_file does not hold a key of 32 bytes.*openssl", ssd={"key_file": key_file})
    monkeypatch.setenv("KVTIER_SSD_KEY", text)
    said += await refusal(store, "KVTIER_SSD_KEY does not hold a key")
    assert not shows(said) and not store.exists()


async def test_a_key_that_is_given_in_the_wrong_place_is_not_quoted(store, monkeypatch):
    said = await refusal(store, "ssd.key_file cannot be read", ssd={"key_file": KEY.hex()})
    said += await refusal(store, "ssd.key is not a setting", ssd={"key": KEY.hex()})
    said += await refusal(store, "ssd.encryption_key", ValidationError, ssd={"encryption_key": KEY.hex()})
    for name in ("KVTIER_KEY", "KVTIER_SSD_ENCRYPTION_KEY"):
        with monkeypatch.context() as patch:
            patch.setenv(name, KEY.hex())
            said += await refusal(store, "(?i)key", ValidationError)
    assert not shows(said) and not store.exists()


async def test_the_key_is_in_no_log_repr_statistic_or_file(store, keyed, caplog):
    caplog.set_level(logging.DEBUG)
    async with ssd_cache(store, MIB) as cache:
        await put(cache, KEYS)
        settings, layout = cache.settings, image_of(store).layout
        secret, ssd = Secret.find(settings.ssd), open_tier(cache, "ssd")
        shown = [cache, settings, settings.model_dump(), secret, vars(ssd), vars(ssd.store), await cache.explain(KEYS)]
        text = repr(shown) + json.dumps(cache.stats())
    text += caplog.text + b"".join(files(store).values()).decode("latin-1")
    for key in (KEY, secret.derive(b"payloads", layout.store_id)):
        assert not shows(text, key)
        assert all(shows(text + leak, key) for leak in (repr(key), key.hex(), key.decode("latin-1")))


async def test_a_wrong_or_missing_key_is_refused_by_name_with_nothing_lost(filled, tmp_path, monkeypatch):
    with (filled / "kvtier.store").open("r+b") as file:  # which an open with the right key mends
        file.write(b"damaged")
    before = files(filled)
    (key_file := tmp_path / "key").write_bytes(OTHER)
    said = await refusal(filled, "ssd.key_file holds the wrong key", ssd={"key_file": key_file})
    with monkeypatch.context() as patch:
        patch.setenv("KVTIER_SSD_KEY", OTHER.hex())
        said += await refusal(filled, "KVTIER_SSD_KEY holds the wrong key")
        patch.delenv("KVTIER_SSD_KEY")
        said += await refusal(filled, "is encrypted. Give its key in ssd.key_file or KVTIER_SSD_KEY")
    assert files(filled) == before and not shows(said) and not shows(said, OTHER)
    async with ssd_cache(filled, None) as cache:
        assert (await get(cache, KEYS)).blocks == 4
    assert files(filled) != before


async def test_a_key_for_a_plain_store_is_refused_with_nothing_lost(store, monkeypatch):
    async with ssd_cache(store, MIB) as cache:
        await put(cache, KEYS)
    before = files(store)
    monkeypatch.setenv("KVTIER_SSD_KEY", KEY.hex())
    await refusal(store, "KVTIER_SSD_KEY asks for encryption, but the store .* was made without")
    assert files(store) == before


def test_a_store_can_be_inspected_without_its_key(filled, monkeypatch):
    monkeypatch.delenv("KVTIER_SSD_KEY")
    assert survey.survey(filled)["blocks"] == 4


async def test_without_cryptography_a_key_names_the_extra_and_a_plain_store_works(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    monkeypatch.setitem(sys.modules, cipher.__name__, None)
    monkeypatch.setenv("KVTIER_SSD_KEY", KEY.hex())
    await refusal(store, r"kvtier\[encryption\]")
    assert not store.exists()
    monkeypatch.delenv("KVTIER_SSD_KEY")
    async with ssd_cache(store, MIB) as cache:
        assert (await put(cache, KEYS)).blocks == 4


def flipped(content):
    return bytes([content[0] ^ 1]) + content[1:]


def tamper(store, part):
    """Change the second block. Except for plain damage, every checksum is made right again."""
    image = image_of(store)
    (first, head), (place, record), *_ = extents(store).items()
    where = payload_at(image, place, record)
    if part in ("nonce", "tag"):
        record = record._replace(**{part: flipped(getattr(record, part))})
    elif part == "another block":
        image.raw[where] = image.raw[payload_at(image, first, head)]
        record = record._replace(nonce=head.nonce, tag=head.tag)
    elif part != "nothing":
        image.raw[where] = flipped(image.raw[where])
    if part != "plain damage":
        checksum = xxh3_64_intdigest(bytes(image.raw[where]), *fold_keys([record.key]))
        image.forge(*place, record._replace(checksum=checksum))
    (store / "kvtier.store").write_bytes(image.raw)


@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("part", ["plain damage", "payload", "nonce", "tag", "another block", "nothing"])
async def test_a_changed_payload_or_seal_is_a_counted_miss_and_a_put_mends_it(filled, part, zero_copy):
    tamper(filled, part)
    async with ssd_cache(filled, None) as cache:
        buffers = page_aligned(empties(4))
        check(KEYS, buffers, hit := await cache.get(KEYS, buffers, zero_copy=zero_copy))
        expected = (4, None, 0) if part == "nothing" else (1, "damaged", 1)
        assert (hit.blocks, hit.reason, tier(cache, "ssd")["damaged"]) == expected
        await put(cache, KEYS)
        assert (await get(cache, KEYS)).blocks == 4


async def test_control_without_the_tags_check_a_forged_payload_is_served(filled, monkeypatch):
    decrypt = cipher.decrypt
    in_python(monkeypatch)
    monkeypatch.setattr(cipher, "decrypt", lambda *arguments: decrypt(*arguments) or True)
    tamper(filled, "payload")
    async with ssd_cache(filled, None) as cache:
        with pytest.raises(AssertionError, match="wrong bytes"):
            await get(cache, KEYS)


WRITERS = """
    import itertools, types
    from kvtier.tiers.codec import batches

    if sys.argv[2] == "counted":
        nonces = (number.to_bytes(12) for number in itertools.count())
        batches.os = types.SimpleNamespace(urandom=lambda size: b"".join(itertools.islice(nonces, size // 12)))

    def write(name):
        settings = kvtier.Settings(ssd={"path": sys.argv[1], "capacity": 4 * MIB})
        with kvtier.BlockingBlockCache("test", settings) as cache:
            assert cache.put(keys := chain(name, 4), payloads(keys, 100)).blocks == 4

    write("before the forks")
    for worker in range(3):
        if not os.fork():
            write(worker)
            os._exit(0)  # as a crash would, this saves nothing
    write("after the forks")
    assert [os.wait()[1] for _ in range(3)] == [0] * 3
"""


@pytest.mark.slow
@pytest.mark.parametrize(("nonces", "distinct"), [("random", 20), ("counted", 8)])
def test_nonces_differ_across_workers_and_forks(store, keyed, nonces, distinct):
    processes.run(WRITERS, store, nonces)
    found = [record.nonce for record in extents(store).values()]
    assert (len(found), len(set(found))) == (20, distinct)


async def test_the_same_block_gets_a_new_nonce_each_time_that_it_is_put(store, keyed):
    seen = set()
    for _ in range(3):
        async with ssd_cache(store, MIB) as cache:
            for _ in range(2):
                await cache.purge(everything=True)
                await put(cache, KEYS[:1])
                await cache.flush()
                seen |= set(extents(store).values())
    assert len({record.key for record in seen}) == 1
    assert len({record.nonce for record in seen}) == len({record.checksum for record in seen}) == len(seen) == 6


async def test_reclaim_moves_ciphertext_as_it_is_so_no_nonce_covers_two_contents(store, keyed):
    hot, seen = [chain(number, 1) for number in range(0, 64, 4)], set()
    async with ssd_cache(store, MIB) as cache:
        for number in range(160):
            await put(cache, keys := chain(number, 1))
            if keys in hot:  # so that every segment keeps a block that is wanted
                await get(cache, keys)
            if number % 20 == 19:
                await cache.flush()
                seen |= set(extents(store).values())
        assert tier(cache, "ssd")["rewritten_bytes"] > 0
        kept = [keys for keys in hot if cache.lookup(keys)]
    contents = {(record.nonce, record.key, record.tag, record.checksum) for record in seen}
    assert len({record.nonce for record in seen}) == len(contents) == 160 < len(seen)
    assert on_disk(store, [keys[0] for keys in hot]) == 0
    async with ssd_cache(store, None) as cache:
        assert [(await get(cache, keys)).blocks for keys in kept] == [1] * len(kept)
    assert len(kept) > 8
