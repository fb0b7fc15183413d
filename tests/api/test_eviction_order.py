import random

import pytest

from kvtier import EvictionOrder, KVTierError
from kvtier.tools.sim import compare
from kvtier.tools.traces.generators import generate

each_policy = pytest.mark.parametrize("policy", ["lru", "arc", "learned", "auto"])


@each_policy
def test_a_chain_leaves_tail_first_and_a_shared_head_last(policy):
    order = EvictionOrder(policy, 10)
    order.use("abc")
    order.use("ade")
    victims = order.evict(9)
    assert sorted(victims) == list("abcde")
    assert victims[-1] == "a"
    assert victims.index("c") < victims.index("b") and victims.index("e") < victims.index("d")
    assert len(order) == 0


@each_policy
def test_a_pin_keeps_a_key_and_its_ancestors_even_if_it_came_first(policy):
    order = EvictionOrder(policy, 10)
    order.pin("b")
    order.pin("b")
    order.use("abc")
    assert order.evict(3) == ["c"]
    order.unpin("b")
    assert order.evict(3) == []
    order.unpin("b")
    assert order.evict(3) == ["b", "a"]


@each_policy
def test_sizes_decide_how_many_keys_make_the_room(policy):
    order = EvictionOrder(policy, 100)
    order.use("abc", sizes=[50, 30, 10])
    assert order.evict(11) == ["c", "b"]


@each_policy
def test_a_key_that_a_later_chain_goes_past_becomes_a_leaf(policy):
    order = EvictionOrder(policy, 10)
    order.use(["page 1", "state", "page 2"])
    order.pin(["page 2"])
    assert order.evict(1) == []
    order.use(["page 1", "page 2"])
    assert order.evict(3) == ["state"]


@each_policy
def test_the_children_of_a_discarded_key_still_keep_its_parent(policy):
    order = EvictionOrder(policy, 10)
    order.use("abc")
    order.discard("bz")
    assert "b" not in order
    assert order.evict(3) == ["c", "a"]


@each_policy
def test_the_hit_rate_is_the_simulators(policy):
    trace, capacity = generate("document-qa", requests=600), 300
    order, hits = EvictionOrder(policy, capacity), 0
    for blocks in trace.requests():
        hits += next((at for at, key in enumerate(blocks.tolist()) if key not in order), len(blocks))
        order.use(keys := blocks.tolist())
        order.pin(keys)
        order.evict(max(len(order) - capacity, 0))
        order.unpin(keys)
    rate = hits * trace.block_tokens / trace.input_tokens.sum()
    assert rate == pytest.approx(compare.simulate(trace, policy, capacity).token_hit_rate, abs=0.01)


@each_policy
@pytest.mark.parametrize("seed", range(5))
def test_any_calls_keep_pinned_keys_and_lose_none(policy, seed):
    rng, order, resident, pins = random.Random(seed), EvictionOrder(policy, 12), set(), []
    for _ in range(600):
        keys = rng.choices(range(200 if seed % 2 else 20), k=rng.randrange(6))
        match rng.randrange(7):
            case 0 | 1 | 2:
                order.use(keys, sizes=rng.choices([1, 3], k=len(keys)))
                resident.update(keys)
            case 3 if len(pins) < 3:
                order.pin(keys)
                pins.append(keys)
            case 3:
                order.unpin(pins.pop(rng.randrange(3)))
            case 4:
                order.discard(keys)
                resident.difference_update(keys)
            case _:
                for victim in order.evict(rng.randrange(12)):
                    resident.remove(victim)
                    assert not any(victim in pinned for pinned in pins)
        assert len(order) == len(resident) and all(key in order for key in resident)
    for pinned in pins:
        order.unpin(pinned)
    assert sorted(order.evict(1000)) == sorted(resident)


@each_policy
def test_the_memory_of_evicted_keys_is_bounded(policy):
    order = EvictionOrder(policy, 10)
    for key in range(500):
        order.pin([-key - 1])
        order.use([key])
        order.evict(max(len(order) - 10, 0))
        order.unpin([-key - 1])
    assert len(order._slots) <= 52


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda order: EvictionOrder("fifo", 1), "one of 'auto', 'arc', 'lru', 'learned', not 'fifo'"),
        (lambda order: EvictionOrder("arc", -1), "capacity must be a whole number"),
        (lambda order: order.evict(0.5), "size must be a whole number"),
        (lambda order: order.use("cd", sizes=[1]), "1 entries for 2 keys"),
        (lambda order: order.use("cd", sizes=[1, 0]), "from 1 to"),
        (lambda order: order.use("cd", sizes=[1, 2**32]), "from 1 to"),
        (lambda order: order.unpin("ab"), "'b' is not pinned"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, message):
    order = EvictionOrder("arc", 4)
    order.use("ab")
    order.pin("a")
    with pytest.raises(KVTierError, match=message):
        misuse(order)
    assert order.evict(4) == ["b"]
