"""Models with windows, states and compressed rows continue from the store exactly as from memory."""

import copy
import pickle
import random

import pytest
import torch
import transformers

import kvtier
from kvtier import KVTierError
from kvtier.integrations.transformers import PrefixCache
from kvtier.integrations.transformers.layout import KVLayout
from tests.integrations.test_transformers import CHUNK, GREEDY, identical, settings
from tests.support.models import FAMILIES, family, prompt

QUICK = ("mistral", "gemma4_text", "falcon_h1", "deepseek_v4")
PLAIN = ("llama", "qwen3", "qwen3_moe", "glm4_moe", "minimax_m2", "deepseek_v3", "glm4_moe_lite")
NO_PAD = {"suppress_tokens": [0]}  # an answer comes back in the next prompt, where a pad token is refused
WINDOW_AND_STATE = ("gemma3_text", "qwen3_5_text")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def each_family(quick=QUICK, but=()):
    kinds = [kind for kind in FAMILIES if kind not in but]
    return [kind if kind in quick else slow(kind) for kind in kinds]


def on_disk(store):
    return settings(ssd={"path": store, "capacity": "16MiB"})


@torch.no_grad()
def in_memory(model, ids, ends, past=None):
    """Return a cache that the model fills by itself, in steps that end at `ends`."""
    past = past or transformers.DynamicCache(config=model.config)
    for end in ends:
        model(ids[:, int(past.get_seq_length()) : end], cache=past)
    return past


def cut_back(model, ids, past, end, to):
    """Run a model without states up to `end` in one step, and then roll its cache back."""
    past.activate_past_recording()
    in_memory(model, ids, [end], past).crop(to - end)
    for layer in past.layers:
        layer.record_past = False
    return past


def turns(model, settings, chunk=CHUNK):
    """Return, for three turns with a restart before each, whether the logits are those from a cache in memory."""

    def turn(ids, hit_tokens, past, edge, new_tokens=4):
        with PrefixCache(model, settings) as prefixes:
            got = prefixes.generate(ids, **(options := GREEDY | NO_PAD | {"max_new_tokens": new_tokens}))
            assert prefixes.last_hit.by_tier == ({"ssd": hit_tokens} if hit_tokens else {})
            has_state = any(part.state for part in prefixes.cache.spec.parts)
        in_memory(model, ids, [edge] if has_state and edge else [], past)
        same.append(identical(got, model.generate(ids, cache=copy.deepcopy(past), **options)))
        return got.sequences, has_state

    same, past = [], transformers.DynamicCache(config=model.config)
    first, has_state = turn(prompt(3 * chunk - 5).to(model.device), 0, past, 2 * chunk, new_tokens=8)
    # The second turn goes on from the answer, whose last edge was passed while decoding.
    in_memory(model, first, range(3 * chunk - 5, 3 * chunk + 1), past)
    second = torch.cat([first, prompt(chunk + 4, 1).to(model.device)], 1)
    turn(second, 3 * chunk, past, 4 * chunk)
    # The third leaves out the second's answer, and so goes on from the last edge of its prompt.
    if not has_state:
        cut_back(model, second, past, second.shape[1], 4 * chunk)
    turn(torch.cat([second[:, :-2], prompt(5, 2).to(model.device)], 1), 4 * chunk, past, None)
    return same


@pytest.mark.parametrize("kind", each_family())
def test_each_turn_after_a_restart_is_identical_to_one_from_memory(store, kind):
    assert turns(family(kind), on_disk(store)) == [True] * 3


@pytest.mark.parametrize("kind", each_family(["qwen3_5_text"], but=PLAIN))
def test_so_it_is_in_bfloat16_where_a_recurrent_state_is_float32(store, kind):
    model = family(kind, torch.bfloat16)
    assert turns(model, on_disk(store)) == [True] * 3
    if kind == "qwen3_5_text":
        with PrefixCache(model, settings()) as prefixes:
            assert {part.dtype for part in prefixes.cache.spec.parts if part.state} == {"bfloat16", "float32"}


@pytest.mark.parametrize("window", [6, 2 * CHUNK + 9, *map(slow, [2, 5, CHUNK, CHUNK + 1, CHUNK + 2, 100 * CHUNK])])
def test_a_window_may_be_shorter_or_longer_than_a_chunk(store, window):
    assert turns(family("gemma3_text", sliding_window=window), on_disk(store)) == [True] * 3


def wiping(prefix, monkeypatch):
    """Make a `PrefixCache` restore zeros for the parts whose names begin with `prefix`."""
    build = KVLayout.build

    def wipe(self, past, stored, length):
        if hasattr(past, "checkpoints"):  # not for the probe, which would refuse the model
            stored = {
                name: torch.zeros_like(own) if length and name.startswith(prefix) else own
                for name, own in stored.items()
            }
        build(self, past, stored, length)

    monkeypatch.setattr(KVLayout, "build", wipe)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("gemma3_text", "kv.0"),
        ("qwen3_5_text", "recurrent_states"),
        slow("lfm2", "conv_states"),
        slow("deepseek_v32", "compressed_states"),
        slow("deepseek_v4", "compression_tails"),
    ],
)
def test_control_a_wiped_window_or_state_changes_the_logits(store, monkeypatch, kind, part):
    wiping(part, monkeypatch)
    assert turns(family(kind), on_disk(store)) == [True, False, False]


def assert_right(prefixes, ids, hit_tokens, **options):
    got, expected = (each.generate(ids, **GREEDY | NO_PAD | options) for each in (prefixes, prefixes.model))
    assert prefixes.last_hit.tokens == hit_tokens
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, atol=1e-3, rtol=0)
    return got.sequences


@pytest.mark.parametrize("kind", [*WINDOW_AND_STATE, "mistral"])
def test_checkpoints_are_at_the_ends_of_turns_and_where_prompts_branch(kind):
    def question(seed):
        return torch.cat([prompt(3 * CHUNK + 2), prompt(3 * CHUNK, seed)], 1)

    with PrefixCache(family(kind, **{} if "qwen" in kind else {"sliding_window": 9}), settings()) as prefixes:
        answer = assert_right(prefixes, question(1), 0, max_new_tokens=2 * CHUNK + 1)
        assert prefixes.cache.positions(answer[0]) == [6 * CHUNK, 8 * CHUNK]
        assert_right(prefixes, question(2), 0)
        assert prefixes.last_hit.matched == 3 * CHUNK
        assert prefixes.cache.positions(question(2)[0]) == [3 * CHUNK, 6 * CHUNK]
        assert_right(prefixes, question(3), 3 * CHUNK)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "changes"), [("gemma3_text", {"sliding_window": 40}), ("lfm2", {})])
def test_conversations_that_branch_anywhere_in_a_small_cache_get_the_models_own_logits(kind, changes):
    model, choose, answers, hits = family(kind, **changes), random.Random(1), [prompt(5)], 0
    with PrefixCache(model, settings(host={"capacity": "128KiB"})) as prefixes:
        for turn in range(30):
            earlier = choose.choice(answers[-4:])[:, : choose.choice([120, choose.randint(1, 120)])]
            ids = torch.cat([earlier, prompt(choose.randint(0, 40), turn)], 1)
            options = GREEDY | NO_PAD | {"max_new_tokens": choose.choice([1, 3, CHUNK + 2])}
            with torch.inference_mode(turn % 3 == 0):
                got, expected = prefixes.generate(ids, **options), model.generate(ids, **options)
            torch.testing.assert_close(got.logits, expected.logits, atol=1e-3, rtol=0)
            answers.append(got.sequences)
            hits += prefixes.last_hit.tokens > 0
    assert hits >= 10


def test_states_are_copied_once_at_each_edge_that_may_be_the_last(monkeypatch):
    with PrefixCache(family("lfm2"), settings()) as prefixes:
        copied, copy_states = [], KVLayout.copy_states
        monkeypatch.setattr(
            KVLayout, "copy_states", lambda self, past: copied.append(past.length) or copy_states(self, past)
        )
        for _ in range(2):
            prefixes.generate(prompt(3 * CHUNK + 9), max_new_tokens=CHUNK, prefill_chunk_size=CHUNK)
    assert copied == [3 * CHUNK, 4 * CHUNK, 4 * CHUNK]


@pytest.mark.parametrize("kind", [*WINDOW_AND_STATE, "mistral"])
def test_a_prompt_that_ends_at_an_edge_hits_again_and_so_does_its_answer(kind):
    with PrefixCache(family(kind, **{} if "qwen" in kind else {"sliding_window": 40}), settings()) as prefixes:
        assert_right(prefixes, prompt(CHUNK - 9, 1), 0)
        answer = assert_right(prefixes, prompt(2 * CHUNK), 0, max_new_tokens=CHUNK + 1)
        assert_right(prefixes, prompt(2 * CHUNK), CHUNK)
        assert_right(prefixes, answer, 3 * CHUNK)


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2", slow("qwen3_5_text"), slow("deepseek_v4")])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 7}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_decode_give_what_the_model_gives_and_store_what_is_right(kind, options):
    model, ids, answers = family(kind), prompt(3 * CHUNK - 4), []
    with PrefixCache(model, settings()) as prefixes:
        for generate in (model.generate, prefixes.generate, prefixes.generate):
            torch.manual_seed(0)
            answers.append(generate(ids, max_new_tokens=6, **NO_PAD, **options))
        assert prefixes.last_hit.tokens == 2 * CHUNK
        assert answers[0].tolist() == answers[1].tolist() == answers[2].tolist()
        assert_right(prefixes, answers[0][:1], (3 if "prefill_chunk_size" in options else 2) * CHUNK)


@pytest.mark.parametrize("kind", [*WINDOW_AND_STATE, "mistral", "mamba2"])
def test_a_loop_of_ones_own_keeps_the_prompts_last_edge_and_the_answers(kind):
    model, ids = family(kind), prompt(6 * CHUNK + 3)
    with PrefixCache(model, settings()) as prefixes:
        past = prefixes.restore(ids[:, : 3 * CHUNK + 9])
        in_memory(model, ids, [*past.step_ends, 4 * CHUNK, 6 * CHUNK, 6 * CHUNK + 1], past)
        assert prefixes.save(ids, pickle.loads(pickle.dumps(past)), stop=4 * CHUNK - 1).tokens == 3 * CHUNK
        assert prefixes.save(ids, past).tokens == 6 * CHUNK
        assert_right(prefixes, ids[:, : 4 * CHUNK], 3 * CHUNK)
        assert_right(prefixes, ids, 6 * CHUNK)


@pytest.mark.parametrize(("kind", "hit_tokens"), [("mistral", 6 * CHUNK), ("qwen3_5_text", 0), ("mamba2", 0)])
def test_one_step_past_the_edge_keeps_a_window_but_no_state(kind, hit_tokens):
    model, ids = family(kind), prompt(6 * CHUNK + 4)
    with PrefixCache(model, settings()) as prefixes:
        model(ids, cache=(past := prefixes.restore(ids)))
        assert prefixes.save(ids, past, stop=2 * CHUNK).tokens == 0
        assert prefixes.save(ids, past).tokens == hit_tokens
        assert_right(prefixes, ids, hit_tokens)


@pytest.mark.parametrize("kind", WINDOW_AND_STATE)
def test_a_cache_that_was_rolled_back_stores_nothing_of_the_tokens_that_it_dropped(kind):
    model, ids = family(kind), prompt(3 * CHUNK + 4)
    other = torch.cat([ids[:, : 3 * CHUNK - 2], prompt(6, 1)], 1)
    with PrefixCache(model, settings()) as prefixes:
        past = prefixes.restore(ids)
        if kind == "gemma3_text":
            cut_back(model, ids, past, 3 * CHUNK + 1, 3 * CHUNK - 2)
        else:
            in_memory(model, ids, [3 * CHUNK, 3 * CHUNK + 1], past).reset()
        in_memory(model, other, [3 * CHUNK + 4], past)
        prefixes.save(other, past)
        assert_right(prefixes, other, 3 * CHUNK if kind == "gemma3_text" else 0)


@pytest.mark.parametrize("kind", WINDOW_AND_STATE)
def test_beams_in_a_loop_of_ones_own_leave_no_checkpoint_of_another_beam(kind):
    model, ids = family(kind), prompt(2 * CHUNK - 3)
    with PrefixCache(model, settings()) as prefixes:
        past = prefixes.restore(ids)
        in_memory(model, ids, past.step_ends, past).reorder_cache(torch.tensor([0, 0]))
        both = torch.cat([ids.repeat(2, 1), prompt(12, 1).view(2, 6)], 1)
        in_memory(model, both, [2 * CHUNK, 2 * CHUNK + 1], past).reorder_cache(torch.tensor([1]))
        assert prefixes.save(both[1:], past).tokens == CHUNK
        assert_right(prefixes, both[1:], CHUNK)


@pytest.mark.parametrize("kind", WINDOW_AND_STATE)
def test_a_cache_that_restore_did_not_return_is_refused(kind):
    model, ids = family(kind), prompt(3 * CHUNK)
    with PrefixCache(model, settings()) as prefixes:
        with pytest.raises(KVTierError, match="the cache that restore returns"):
            prefixes.save(ids, in_memory(model, ids, [3 * CHUNK]))
        assert prefixes.cache.stats()["put"]["calls"] == 0
    assert not model.base_model._forward_pre_hooks


def test_a_change_of_a_model_without_attention_is_noticed_in_a_loop_of_ones_own():
    with PrefixCache(model := family("mamba2"), settings()) as prefixes:
        past = prefixes.restore(ids := prompt(CHUNK))
        model.get_input_embeddings().weight.data.neg_()
        model(ids, cache=past)
        model.get_input_embeddings().weight.data.neg_()
        with pytest.raises(KVTierError, match="from restore to save"):
            prefixes.save(ids, past)


def test_a_chunk_that_would_split_a_compressed_row_is_refused():
    with pytest.raises(KVTierError, match="multiple of 16"):
        PrefixCache(family("deepseek_v4"), kvtier.Settings(chunk_tokens=24, host={"capacity": "1MiB"}))


@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", {"kv_heads": 2, "head_dim": 8}), ("deepseek_v3", {"latent_dim": 16})]
)
def test_a_model_with_plain_attention_has_a_spec_without_parts_as_in_existing_stores(kind, sizes):
    with PrefixCache(family(kind), settings()) as prefixes:
        spec = prefixes.cache.spec
    assert spec == kvtier.KVSpec(model=f"transformers/{kind}", revision=spec.revision, layers=2, dtype="fp32", **sizes)
