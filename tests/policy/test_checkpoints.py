"""Which checkpoints are kept, and in what order a full tier gives blocks up. The simulator drives the real index."""

from collections import Counter
from random import Random

import pytest

from kvtier import Part
from kvtier.eviction import POLICIES
from kvtier.index.quotas import Shares
from kvtier.keys import NO_KEY, Chain, LazyKeys, side_keys
from kvtier.policy.checkpoints import last_fork, note_checkpoint
from kvtier.policy.hits import SideKeys
from kvtier.tensors.layout import BlockLayout
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimCache, SimMemory
from tests.support.blocks import MIB
from tests.support.index import key

PAGE = 4096
ROWS = Part("rows", 1, (PAGE // 2,), "uint8")
STATE = BlockLayout([ROWS, Part("state", 1, (4 * PAGE,), "uint8", state=True)], 2)
WINDOW = BlockLayout([ROWS, Part("window", 1, (PAGE // 2,), "uint8", window=3)], 2)
WIDE_WINDOW = BlockLayout([ROWS, Part("window", 1, (PAGE // 2,), "uint8", window=7)], 2)
every_policy = pytest.mark.parametrize("eviction", POLICIES)


def chain(names, tenant=NO_KEY):
    """Return a chain with a block for each name."""
    return Chain([key(names[: at + 1]) for at in range(len(names))], b"n" * 16, tenant)


def in_memory(layout, pages=1000, eviction="arc"):
    return SimCache([SimMemory(pages * PAGE, POLICIES[eviction])], layout)


def serve(cache, *prompts):
    """Get and put each prompt. Return the last one's hit."""
    for names in prompts:
        hit = sum(cache.get(chain(names)))
        cache.put(chain(names))
    return hit


def kept(cache, names, layout, level=0):
    """Return the positions after those blocks of a chain that have a side block which is not spare."""
    blocks, keys = cache.tiers[level].blocks, chain(names).keys
    slots = blocks.table.find_all(side_keys(layout.sides[0].name, keys, range(len(keys))))
    return [end for end, slot in enumerate(slots, 1) if blocks.live[slot] and not blocks.sides.spare([slot])]


def test_a_turn_makes_the_checkpoint_that_it_went_on_from_spare_and_a_hit_there_keeps_it_again():
    serve(cache := in_memory(STATE), "ab", "abcd", "abcdef")
    assert kept(cache, "abcdef", STATE) == [6]
    assert serve(cache, "abx") == 2
    assert kept(cache, "abcdef", STATE) == [2, 6]


def answer(cache, names):
    cache.put(chain(names), "decode")


def test_a_conversation_whose_answers_are_rewritten_keeps_only_its_latest_prompts_and_answers_checkpoints():
    cache = in_memory(STATE)
    for names in ("ab", "abcd", "abcdef"):
        assert serve(cache, names) == len(names) - 2
        answer(cache, names + "XY")
    assert [kept(cache, names, STATE) for names in ("abXY", "abcdXY", "abcdefXY")] == [[], [], [6, 8]]


@pytest.mark.parametrize("other_use", ["a second answer", "a hit", "a next turn"])
def test_an_answer_that_is_not_alone_or_is_in_use_makes_a_fork(other_use):
    serve(cache := in_memory(STATE), "ss")
    answer(cache, "ssX")
    if other_use == "a second answer":
        answer(cache, "ssY")
    elif other_use == "a hit":
        cache.get(chain("ssXz"))
    else:
        cache.put(chain("ssXz"))
    serve(cache, "ssab")
    assert max(kept(cache, "ssXz", STATE)) > 2 and kept(cache, "ssab", STATE) == [2, 4]


def test_only_the_windows_of_the_last_two_positions_are_kept_even_if_they_were_spare():
    serve(cache := in_memory(WIDE_WINDOW), "abcdef", "abcdefg")
    assert kept(cache, "abcdefg", WIDE_WINDOW) == [4, 5, 6, 7]
    cache.put(chain("abcd"))
    assert kept(cache, "abcdefg", WIDE_WINDOW) == [1, 2, 3, 4, 5, 6, 7]


@every_policy
def test_spare_checkpoints_leave_oldest_first_and_before_any_other_block(eviction):
    serve(cache := in_memory(STATE, 24, eviction), "ab", "wx", "abcd", "wxyz")
    cache.tiers[0].blocks.allocate([key("plain")], [PAGE], NO_KEY, True)
    assert [cache.last_hit(chain(names)) for names in ("ab", "wx", "abcd", "wxyz")] == [0, 2, 4, 4]
    assert +Counter(cache.tiers[0].blocks.counters.evictions) == {"spare": 1}


@every_policy
def test_a_shared_prefix_keeps_its_checkpoint_after_its_other_branches_have_left(eviction):
    serve(cache := in_memory(STATE, eviction=eviction), "ssa", "ssb")
    blocks, other = cache.tiers[0].blocks, chain("ssa").keys
    blocks.drop(blocks.stored([*side_keys(STATE.sides[0].name, other, [2]), other[2]]))
    serve(cache, "ssbc", "ssbcd")
    assert kept(cache, "ssbcd", STATE) == [2, 5]
    assert last_fork([blocks], chain("ssbcd").keys) == 2


@every_policy
def test_rows_that_have_lost_their_last_checkpoint_leave_before_rows_that_can_hit(eviction):
    cache = in_memory(STATE, 31, eviction)
    serve(cache, "abcdefgh")
    blocks, rows = cache.tiers[0].blocks, chain("abcdefgh").keys
    serve(cache, "m", "n", "o")
    for _ in range(3):
        blocks.touch(blocks.stored(rows))  # to the policy, the rows are now the most valuable
    serve(cache, "p", "q")
    assert [cache.last_hit(chain(names)) for names in "mnopq"] == [1] * 5
    assert cache.held(chain("abcdefgh")) == 6


def test_under_arc_a_conversation_that_has_come_back_outlasts_a_scan_with_its_new_checkpoint():
    serve(cache := in_memory(STATE, 40), "abc", "abcd", "xyz", *"0123456789")
    assert [cache.last_hit(chain(names)) for names in ("abcd", "xyz")] == [4, 0]


def test_under_arc_a_one_time_question_leaves_its_documents_window_among_the_reused_blocks():
    serve(cache := in_memory(WINDOW, 30), "doc1", "doc2", "doc3", *"0123456789ABCDEFGH")
    assert cache.last_hit(chain("doc4")) == 3


def test_side_blocks_do_not_disturb_what_learned_sees_of_requests():
    caches = [in_memory(layout, eviction="learned") for layout in (PAGE, STATE)]
    seen = []
    for cache in caches:
        serve(cache, "ab", "xy", "abc", "xyz", "abcd")
        policy = (blocks := cache.tiers[0].blocks).policy
        runs = getattr(policy, "_policy", policy)._runs
        seen.append([runs.now, *(runs.kind[runs.of[slot]] for slot in blocks.stored(chain("abcd").keys))])
        assert runs.waits().size.all()
    assert seen[0] == seen[1]


@every_policy
def test_spare_windows_take_nothing_from_conversations_that_only_go_on(eviction):
    cache, talks = in_memory(WINDOW, 64, eviction), [name * 4 for name in "abcd"]
    serve(cache, *talks)
    for _ in range(3):
        talks = [names + "..." for names in talks]
        assert [serve(cache, names) for names in talks] == [len(talks[0]) - 3] * 4
    assert cache.tiers[0].blocks.policy.stats()["spare_target_bytes"] == 0


@every_policy
def test_spare_windows_gain_room_while_prompts_branch_and_lose_it_when_rows_are_missed(eviction):
    cache = in_memory(WINDOW, 400, eviction)
    documents = [(number,) * 8 for number in range(150)]
    hits = [serve(cache, (*names, *"one"), (*names, *"two")) for names in documents]
    stats = cache.tiers[0].blocks.policy.stats
    assert hits.count(0) <= 2 and stats()["spare_target_bytes"] > 0
    serve(cache, *[(-1 - number,) * 8 for number in range(41)] * 4)
    assert stats()["spare_target_bytes"] == 0


def test_within_a_quota_spare_blocks_take_only_free_room_and_leave_first():
    cache = in_memory(WINDOW, 40)
    cache.tiers[0].blocks.set_quotas(Shares(0.5, {}, 1))
    prompts = [chain(name * 5, b"t" * 16) for name in "abc"]
    for prompt in prompts:
        cache.put(prompt)
    assert list(map(cache.last_hit, prompts)) == [5, 5, 5]
    assert cache.tiers[0].blocks.used_bytes == 20 * PAGE


def test_a_log_keeps_spare_blocks_while_it_has_room_and_takes_none_once_it_has_been_full():
    cache = SimCache([log := LogTier(MIB, POLICIES["arc"])], WINDOW)
    serve(cache, "abcd", "abcdefgh")
    assert log.written_bytes == log.blocks.used_bytes == 16 * PAGE
    serve(cache, *[(number,) * 8 for number in range(40)])
    log.blocks.finish([slot for slot, live in enumerate(log.blocks.live) if live])
    before_bytes = log.written_bytes
    serve(cache, "stuvwxyz")
    assert log.written_bytes - before_bytes == (8 + 2) * PAGE


def test_a_tier_keeps_the_older_checkpoint_until_it_has_a_newer_one():
    cache = SimCache([SimMemory(MIB, POLICIES["arc"]), LogTier(MIB, POLICIES["arc"])], STATE)
    serve(cache, "ab")
    cache.get(chain("abc"))
    cache.put(chain("abc"), flash=False)
    assert [kept(cache, "abc", STATE, level) for level in (0, 1)] == [[3], [2]]
    serve(cache, "abcd")
    assert [kept(cache, "abcd", STATE, level) for level in (0, 1)] == [[4], [4]]


def test_a_put_reads_neither_a_long_prefix_nor_a_popular_blocks_children(monkeypatch):
    cache, long = in_memory(STATE, 20_000), tuple(range(1000))
    serve(cache, *[("system", number) for number in range(300)], long[:990], long)
    blocks, steps = cache.tiers[0].blocks, Counter()
    children = blocks.tree.children
    monkeypatch.setattr(blocks.tree, "children", lambda slot: (steps.update("c") or own for own in children(slot)))
    serve(cache, ("system", "new"), ("system", "new", "more"), ("system",))
    assert 0 < steps["c"] < 20
    keys = chain((*long, "more")).keys
    cache.get(chain(long))
    lazy = LazyKeys(len(keys), lambda start, stop: steps.update("k" * (stop - start)) or keys[start:stop])
    note_checkpoint([blocks], lazy, [SideKeys(1, lambda at: side_keys(STATE.sides[0].name, lazy, at))])
    assert 0 < steps["k"] < 50


@every_policy
@pytest.mark.parametrize("layout", [STATE, WIDE_WINDOW], ids=["state", "window"])
def test_random_traffic_keeps_every_count_right_and_leaves_no_block_stuck(layout, eviction):
    chance, policy = Random(0), POLICIES[eviction]
    cache = SimCache([SimMemory(60 * PAGE, policy), LogTier(MIB, policy)], layout)
    talks, pins = [()], []
    for step in range(400):
        names = chance.choice(talks[-12:])
        names = names[: chance.choice([99, 99, chance.randrange(12)])] + (step,) * chance.randint(1, 5)
        talks.append(names if len(names) < 25 else ())
        cache.get(chain(names))
        cache.put(chain(names), chance.choice(["prefill", "decode"]), flash=chance.random() < 0.9)
        blocks = cache.tiers[0].blocks
        blocks.pin(pinned := chance.sample([slot for slot, live in enumerate(blocks.live) if live], 2))
        blocks.unpin(pins)
        pins = pinned
    cache.tiers[0].blocks.unpin(pins)
    for blocks in (tier.blocks for tier in cache.tiers):
        live = [slot for slot, is_live in enumerate(blocks.live) if is_live]
        assert sum(blocks.costs(live)) == blocks.used_bytes
        assert sum(blocks.costs(blocks.sides.spare(live))) == blocks.policy.stats()["spare_bytes"]
        children = Counter(filter(None, (blocks.tree.parent[slot] for slot in live)))
        assert {slot: refs for slot, refs in enumerate(blocks._refs) if refs} == children
        assert blocks._evict(0)
