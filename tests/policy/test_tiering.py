"""The tiering decisions, as tables. A row gives a run's state in each tier: stored (S), pending (p) or absent (-)."""

from dataclasses import dataclass, field

import pytest

from kvtier.eviction import POLICIES
from kvtier.index.block_index import ABSENT, PENDING, STORED
from kvtier.index.reservations import ReservationLevel, Reservations
from kvtier.keys import NO_KEY, Chain, block_keys
from kvtier.policy.states import Home
from kvtier.policy.tiering import (
    ChainAllocator,
    PutAction,
    TierRoles,
    TierRun,
    Traits,
    lacking_below,
    may_preempt,
    plan_get,
    plan_put,
    survey,
)
from kvtier.tools.sim.replay import SimMemory

TRAITS = {
    "hbm": Traits(addressable=True, home=Home.HBM),
    "host": Traits(addressable=True, home=Home.HOST),
    "ssd": Traits(persistent=True),
    "shared": Traits(persistent=True, remote=True),
}
STATES = {"S": STORED, "p": PENDING, "-": ABSENT}
CHAIN = Chain(block_keys(NO_KEY, NO_KEY, [b"%d" % at for at in range(8)]), NO_KEY, NO_KEY)


@dataclass(eq=False)
class Fake:
    name: str
    capacity: int = 100
    in_service: bool = True
    reservations: object = None
    blocks: object = field(init=False)

    def __post_init__(self):
        self.traits, self.blocks = TRAITS[self.name], SimMemory(self.capacity, POLICIES["lru"]).blocks

    def store(self, count, *, commit=True):
        slots = self.blocks.allocate(CHAIN.keys[:count], [1] * count, NO_KEY, True)
        if commit:
            self.blocks.commit(slots)
            self.blocks.unpin(slots)
        return self


def runs(row):
    """A dot stands for a tier that is off."""
    return [TierRun(Fake(name), STATES[state], [1]) for name, state in zip(TRAITS, row, strict=True) if state != "."]


def names(tiers):
    return " ".join(getattr(each, "tier", each).name for each in tiers if each)


@pytest.mark.parametrize(
    ("row", "serving", "others", "promote_to", "backfill", "needs_read", "is_remote"),
    [
        ("SSSS", "hbm", "host ssd shared", "", "", False, False),
        ("-S-S", "host", "shared", "hbm", "", False, False),
        ("--S-", "ssd", "", "host hbm", "", True, False),
        ("-pS-", "ssd", "", "hbm", "", True, False),
        ("---S", "shared", "", "host hbm", "ssd", True, True),
        ("--pS", "shared", "", "host hbm", "", True, True),
        ("...S", "shared", "", "", "", True, True),
    ],
)
def test_a_get_is_served_by_the_fastest_tier_and_fills_the_faster_ones(
    row, serving, others, promote_to, backfill, needs_read, is_remote
):
    plan = plan_get(runs(row))
    assert names([plan.serving]) == serving
    assert (names(plan.other_copies), names(plan.promote_to), names([plan.backfill])) == (others, promote_to, backfill)
    assert (plan.needs_read, plan.is_remote) == (needs_read, is_remote)


@pytest.mark.parametrize("row", ["----", "pppp", ".-p."])
def test_a_block_that_no_tier_has_stored_is_a_miss(row):
    assert plan_get(runs(row)) is None


@pytest.mark.parametrize(
    ("row", "options", "action", "targets", "revive"),
    [
        ("----", {}, "WRITE", "hbm host ssd shared", ""),
        ("----", {"after_remote": True}, "WRITE", "hbm host shared", ""),
        ("----", {"has_bytes": False}, "MISSING_PREFIX", "", ""),
        ("-p--", {}, "WAIT", "", ""),
        ("---p", {"has_bytes": False}, "WAIT", "", ""),
        ("-S--", {}, "COPY_DOWN", "ssd shared", ""),
        ("S-p-", {}, "COPY_DOWN", "host shared", ""),
        ("--S-", {"has_bytes": False}, "COPY_DOWN", "shared", "ssd"),
        ("-S--", {"after_remote": True}, "COPY_DOWN", "shared", ""),
        ("SSSS", {}, "COPY_DOWN", "", "ssd shared"),
        ("---S", {}, "WRITE", "hbm host ssd", ""),
        ("-p-S", {}, "WAIT", "", ""),
        ("---S", {"has_bytes": False}, "SKIP_REMOTE", "", ""),
        ("...S", {}, "SKIP_REMOTE", "", ""),
    ],
)
def test_a_put_writes_its_own_bytes_only_where_no_local_tier_has_the_block(row, options, action, targets, revive):
    plan = plan_put(runs(row), **options)
    assert (plan.action, names(plan.targets), names(plan.revive)) == (PutAction[action], targets, revive)


@pytest.mark.parametrize(
    ("having", "after_remote", "lacking"),
    [("hbm ssd", False, "host shared"), ("ssd", False, "shared"), ("host", True, "shared"), ("shared", False, "")],
)
def test_a_held_prefix_is_copied_down_and_never_up(having, after_remote, lacking):
    tiers = [Fake(name) for name in TRAITS]
    holders = [each for each in tiers if each.name in having.split()]
    assert names(lacking_below(tiers, holders, after_remote=after_remote)) == lacking


def test_a_survey_ends_where_any_tier_changes_and_an_outage_counts_as_empty():
    tiers = [Fake("hbm").store(5), Fake("host").store(3, commit=False), Fake("ssd", in_service=False).store(1)]
    assert [(run.state, len(run.slots)) for run in survey(tiers, CHAIN.keys)] == [
        (STORED, 3),
        (PENDING, 3),
        (ABSENT, 3),
    ]


def test_roles_follow_from_traits_and_notice_a_wrong_order():
    roles = TierRoles([Fake(name) for name in TRAITS])
    groups = roles.memory, roles.drives, roles.remote, roles.persistent, roles.homes.values()
    assert list(map(names, groups)) == ["hbm host", "ssd", "shared", "ssd shared", "hbm host"]
    assert roles.is_in_order and not TierRoles([Fake("shared"), Fake("ssd")]).is_in_order


@pytest.mark.parametrize(("pending_below", "preempts"), [(1, True), (2, False)])
def test_reservations_stand_while_write_backs_will_free_a_quarter_of_the_tier(pending_below, preempts):
    tiers = [Fake("host", 8), Fake("ssd").store(pending_below, commit=False)]
    assert (may_preempt(tiers, tiers[0]), may_preempt(tiers, tiers[1])) == (preempts, True)


@pytest.mark.parametrize(
    ("name", "capacity", "head", "taken"), [("host", 8, 2, 2), ("host", 2, 2, 0), ("host", 2, 0, 2), ("ssd", 8, 2, 0)]
)
def test_only_memory_takes_a_chains_tail_without_its_parent_and_never_at_the_cost_of_its_head(
    name, capacity, head, taken
):
    tier = Fake(name, capacity).store(head)
    assert len(ChainAllocator(CHAIN).allocate(tier, 4, [1, 1], CHAIN.keys[3])) == taken


def test_a_chain_that_has_filled_a_tier_does_not_go_on_further_along():
    tier, allocator = Fake("host", 3), ChainAllocator(CHAIN, lambda _: 0)
    slots = allocator.allocate(tier, 0, [1] * 5, NO_KEY)
    tier.blocks.commit(slots)
    tier.blocks.unpin(slots)
    assert (len(slots), allocator.allocate(tier, 5, [1], CHAIN.keys[4])) == (3, [])
    assert ChainAllocator(CHAIN, lambda _: 0).allocate(tier, 5, [1], CHAIN.keys[4])


@pytest.mark.parametrize(
    ("level", "preempt", "taken"),
    [("QUEUED", True, 1), ("QUEUED", False, 0), ("RUNNING", True, 1), ("PINNED", True, 0)],
)
def test_a_reservation_gives_way_only_when_asked_and_a_pinned_one_never(level, preempt, taken):
    tier, other = Fake("host", 2).store(2), Chain([b"x" * 16], NO_KEY, NO_KEY)
    tier.reservations = Reservations(tier.blocks)
    tier.reservations.take(CHAIN.keys[:2], ReservationLevel[level])
    assert len(ChainAllocator(other).allocate(tier, 0, [1], NO_KEY, preempt=preempt)) == taken
