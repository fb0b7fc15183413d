"""Rule pages and a ledger that pass their checksum and say anything give a store or a clear error."""

import asyncio
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.admission import Spending, WriteBudget
from kvtier.policy.purge.rules import EVERYTHING
from kvtier.runtime import clock
from kvtier.tiers.ssd.format import rule_pages, superblock
from kvtier.tiers.ssd.format.rule_pages import LAST_EPOCH, RulePages, decode_rules, encode_rules, max_rules
from kvtier.tiers.ssd.format.superblock import LEDGER_OFFSETS, RULES_BYTES, RULES_OFFSETS, Superblock
from tests.support.blocks import MIB, chain, put, ssd_cache
from tests.trust.fuzzing import (
    BUDGET,
    UNTIL_IT_FAILS,
    examples,
    memory_within,
    mutated,
    served,
    sound_image,
    unsigned,
    use,
)

LAYOUT = Superblock.plan(bytes(16), MIB, 0)
LEDGERS = st.tuples(unsigned(64), st.builds(Spending, unsigned(64), unsigned(64), unsigned(64)))


@st.composite
def rule_bodies(draw):
    """Pages with a few odd fields. If all were odd, hardly any would get past the first check."""
    is_short, digests = draw(st.booleans()), st.binary(min_size=16, max_size=16)
    place = () if is_short else (digests, unsigned(32))
    time = () if is_short else (st.just(0) | unsigned(64),)
    rules = draw(st.lists(st.tuples(st.integers(0, 5), digests, *place, st.integers(0, 6), *time), max_size=3))
    fields = [1, 5, 0, 5, len(rules), *draw(st.sampled_from([(0, 0), (360_000, 360_000)])), 0, 0, 0]
    for at in draw(st.lists(st.integers(0, len(fields) - 1), max_size=3)):
        fields[at] = draw(unsigned(32 if 1 <= at <= 6 else 64))
    head = rule_pages._HEADER.pack(*fields, draw(st.sampled_from([bytes(16), clock.boot_id()])))
    if is_short:
        return b"1" + head + b"".join(rule_pages._SHORT_RULE.pack(*rule) for rule in rules)
    fleets = rule_pages._FLEETS.pack(draw(st.binary(max_size=70)), draw(*time), draw(*time), b"bits")
    return b"2" + head + fleets + b"".join(rule_pages._RULE.pack(*rule) for rule in rules)


def sealed(layout, body):
    """The body's first byte chooses the format."""
    seed = rule_pages._SHORT_RULES_SEED if body.startswith(b"1") else rule_pages._RULES_SEED
    return layout.seal(body[1:], RULES_BYTES, seed)


def check_rules(body):
    with memory_within():
        found = decode_rules(LAYOUT, sealed(LAYOUT, body))
    if found is not None:
        rules = found.rules
        assert max(rules.floor, rules.erased, *rules.numbers.values()) <= rules.epoch
        assert decode_rules(LAYOUT, encode_rules(LAYOUT, found)) == found
        if rules.epoch < LAST_EPOCH:
            following = RulePages(found.sequence + 2, rules.with_rules([EVERYTHING], max_rules(LAYOUT.version)))
            assert len(encode_rules(LAYOUT, following)) == RULES_BYTES


def check_ledger(ledger):
    with memory_within():
        found = LAYOUT.decode_ledger(LAYOUT.encode_ledger(*ledger))
    if found is not None:
        assert found == ledger
        spending = WriteBudget(1 << 48, 1 << 47).spend(found[1], 1 << 47, 0)
        assert len(LAYOUT.encode_ledger(found[0] + 1, spending)) == PAGE_BYTES


@examples(60)
@given(mutated(rule_bodies()))
def test_any_rule_pages_are_refused_or_can_take_the_next_rule(body):
    check_rules(body)


@examples(40)
@given(LEDGERS)
def test_any_ledger_is_refused_or_can_take_the_next_grant(ledger):
    check_ledger(ledger)


@examples(30)
@given(st.data())
def test_garbled_rule_pages_and_ledgers_are_never_believed(data):
    rules, ledger = RulePages(7), (7, Spending(1, 2, 3))
    for sound, value, decode in (
        (encode_rules(LAYOUT, rules), rules, lambda pages: decode_rules(LAYOUT, pages)),
        (LAYOUT.encode_ledger(*ledger), ledger, LAYOUT.decode_ledger),
    ):
        pages = data.draw(mutated(st.just(sound)))
        with memory_within():
            assert decode(pages) == (value if pages == sound else None)


@pytest.mark.parametrize(
    ("check", "values"), [(check_rules, rule_bodies()), (check_ledger, LEDGERS)], ids=["rules", "ledger"]
)
def test_control_numbers_that_are_believed_are_found(monkeypatch, check, values):
    monkeypatch.setattr(rule_pages, "LATEST_NS", 1 << 64)
    monkeypatch.setattr(superblock, "_MAX_IN_LEDGER", 1 << 64)
    with pytest.raises(struct.error):
        UNTIL_IT_FAILS(given(values)(lambda value: check(value)))()


@pytest.mark.slow
@examples(40)
@given(rule_bodies(), st.sampled_from([RULES_OFFSETS, RULES_OFFSETS[:1]]), st.sampled_from([None, "1h"]))
def test_a_store_with_any_rule_pages_gives_right_bytes_misses_or_a_clear_error(tmpfs, body, offsets, ttl):
    image = sound_image()
    for offset in offsets:
        image.write(offset, sealed(image.layout, body))
    try:
        asyncio.run(use(image.save(tmpfs), ttl=ttl))
    except KVTierError as error:
        assert "purge" in str(error)


@pytest.mark.slow
@examples(30)
@given(LEDGERS, st.sampled_from([LEDGER_OFFSETS, LEDGER_OFFSETS[:1]]))
def test_a_store_with_any_ledger_serves_all_its_blocks(tmpfs, ledger, offsets):
    image = sound_image()
    for offset in offsets:
        image.write(offset, image.layout.encode_ledger(*ledger))
    assert asyncio.run(use(image.save(tmpfs), **BUDGET)) == [4, 3, 3]


@pytest.mark.parametrize(("offsets", "reason"), [(LEDGER_OFFSETS[:1], None), (LEDGER_OFFSETS, "write_budget")])
async def test_a_ledger_that_makes_no_sense_gives_way_to_the_other_or_counts_as_spent(tmpfs, offsets, reason):
    image = sound_image()
    for offset in offsets:
        image.write(offset, image.layout.encode_ledger(2**64 - 1, Spending()))
    async with ssd_cache(image.save(tmpfs), None, ssd=BUDGET) as cache:
        assert (await put(cache, chain("new", 4), 64 << 10)).reason == reason
        assert await served(cache) == [4, 3, 3]
