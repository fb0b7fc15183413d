import pickle

import pytest
import torch
import transformers
from transformers import GenerationConfig

import kvtier
from kvtier import KVTierError
from kvtier.integrations.transformers import PrefixCache
from kvtier.tiers.ssd.admin.survey import survey
from tests.support.models import prompt, tiny

CHUNK = 16
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "first_k_dense_replace": 2,
}


def settings(**tiers):
    return kvtier.Settings(chunk_tokens=CHUNK, **tiers or {"host": {"capacity": "1MiB"}})


def from_memory(model, computed, tokens, ids):
    past = transformers.DynamicCache(config=model.config)
    for number, layer in enumerate(computed.layers):
        past.update(layer.keys[:, :, :tokens], layer.values[:, :, :tokens], number)
    return model.generate(ids, cache=past, **GREEDY)


def identical(left, right):
    return torch.equal(left.sequences, right.sequences) and all(map(torch.equal, left.logits, right.logits))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("llama", {"dtype": torch.bfloat16}), ("gpt2", {}), ("qwen3", {}), ("deepseek_v3", MLA)],
    ids=["gqa", "gqa-bf16", "mha", "qwen3", "mla"],
)
def test_a_hit_after_a_restart_is_identical_to_one_from_memory(store, kind, changes):
    model, first = tiny(kind, **changes), prompt(3 * CHUNK + 5)
    second, on_disk = torch.cat([first[:, : 2 * CHUNK + 3], prompt(20, 1)], 1), {"path": store, "capacity": "8MiB"}
    with PrefixCache(model, settings(ssd=on_disk)) as prefixes:
        computed = prefixes.generate(first, **GREEDY)
        assert (prefixes.last_hit.tokens, prefixes.last_hit.reason) == (0, "miss")
        assert identical(computed, model.generate(first, **GREEDY))
    with PrefixCache(tiny(kind, **changes), settings(ssd=on_disk)) as prefixes:
        restored = prefixes.generate(second, **GREEDY)
        assert prefixes.last_hit.by_tier == {"ssd": 2 * CHUNK}
    assert identical(restored, from_memory(model, computed.cache, 2 * CHUNK, second))


def test_a_store_shows_the_model_by_the_name_that_it_was_loaded_with(store):
    (model := tiny("llama")).config.name_or_path = "org/tiny"
    with PrefixCache(model, settings(ssd={"path": store, "capacity": "8MiB"}), revision="v1") as prefixes:
        prefixes.generate(prompt(CHUNK + 1), adapter="sql", **GREEDY)
    (held,) = survey(store)["namespaces"]
    assert (held["model"], held["revision"], held["adapters"][0]["name"]) == ("org/tiny", "v1", "sql")


def test_control_other_kv_under_the_same_tokens_changes_the_answer():
    model, ids = tiny(), prompt(2 * CHUNK + 3)
    with PrefixCache(model, settings()) as prefixes:
        prefixes.save(ids, model.generate(prompt(2 * CHUNK + 3, 1), **GREEDY).cache)
        wrong = prefixes.generate(ids, **GREEDY)
    assert not identical(wrong, from_memory(model, model.generate(ids, **GREEDY).cache, 2 * CHUNK, ids))


def test_the_model_computes_only_what_is_not_held_and_always_the_last_token():
    model, ids, seen = tiny(), prompt(3 * CHUNK), []
    with PrefixCache(model, settings()) as prefixes:
        model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].shape[1]))
        answers = [prefixes.generate(ids, max_new_tokens=1) for _ in range(2)]
    assert seen == [3 * CHUNK, CHUNK]
    assert torch.equal(*answers)


@pytest.mark.parametrize("options", [{"attention_mask": torch.ones(1, 2 * CHUNK + 3)}, {"eos_token_id": [5, 0]}])
def test_pad_tokens_that_are_not_masked_are_cached_as_any_other(options):
    model, ids = tiny(initializer_range=0.3), prompt(2 * CHUNK + 3)
    ids[0, :10] = model.config.pad_token_id
    with PrefixCache(model, settings()) as prefixes:
        answers = [each.generate(ids, max_new_tokens=4, **options).tolist() for each in (model, prefixes, prefixes)]
        assert prefixes.last_hit.tokens == 2 * CHUNK
    assert answers[0] == answers[1] == answers[2]


def test_the_hit_rate_counts_the_blocks_that_missed():
    with PrefixCache(tiny(), settings()) as prefixes:
        for seed in range(1, 4):
            prefixes.generate(torch.cat([prompt(CHUNK), prompt(3 * CHUNK + 1, seed)], 1), max_new_tokens=1)
        gets = prefixes.cache.stats()["get"]
    assert (gets["blocks"], gets["asked_blocks"], gets["stopped"]["miss"]) == (2, 12, 3)


def test_a_loop_of_ones_own_saves_up_to_stop():
    model, ids = tiny(), prompt(3 * CHUNK + 1)
    with PrefixCache(model, settings()) as prefixes:
        model(ids, cache=(past := prefixes.restore(ids)))
        assert prefixes.save(ids, past, stop=2 * CHUNK + 1).tokens == 2 * CHUNK
        assert pickle.loads(pickle.dumps(prefixes.restore(ids))).get_seq_length() == 2 * CHUNK


def test_the_next_turn_finds_the_last_answer():
    with PrefixCache(tiny(), settings()) as prefixes:
        turn = prefixes.generate(prompt(5), max_new_tokens=2 * CHUNK)
        prefixes.generate(torch.cat([turn, prompt(5)], 1), max_new_tokens=1)
        assert prefixes.last_hit.tokens == 2 * CHUNK


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 8},
        {"guidance_scale": 2.0},
        {"generation_config": GenerationConfig(do_sample=True, top_p=0.9, token_healing=False, chat_format="own")},
        {
            "logits_processor": [transformers.TopKLogitsWarper(3)],
            "stopping_criteria": [transformers.MaxTimeCriteria(1e9)],
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_decode_give_what_the_model_gives(options):
    model, ids = tiny(initializer_range=0.3), prompt(2 * CHUNK + 3)
    with PrefixCache(model, settings()) as prefixes:
        answers = []
        for generate in (model.generate, prefixes.generate, prefixes.generate):
            torch.manual_seed(0)
            answers.append(generate(ids, max_new_tokens=CHUNK, **options).tolist())
        assert prefixes.last_hit.tokens == 2 * CHUNK
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(
    ("other", "revisions", "found"),
    [
        ({}, (None, None), 2 * CHUNK),
        ({"seed": 1}, (None, None), 0),
        ({"rms_norm_eps": 0.1}, (None, None), 0),
        ({}, ("a", "a"), 2 * CHUNK),
        ({}, ("a", "b"), 0),
    ],
)
def test_blocks_belong_to_the_weights_and_the_configuration(store, other, revisions, found):
    for model, revision in zip((tiny(), tiny(**other)), revisions, strict=True):
        with PrefixCache(model, settings(ssd={"path": store, "capacity": "4MiB"}), revision=revision) as prefixes:
            prefixes.generate(prompt(2 * CHUNK + 1), max_new_tokens=1)
    assert prefixes.last_hit.tokens == found


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("mamba", {"initializer_range": 0.3}, "computed in several steps"),
        ("mamba", {"dtype": torch.bfloat16}, "drop their state"),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32}, "one entry for each token"),
        ("minimax", {"num_local_experts": 2}, "cache of its own"),
        ("rwkv", {"attention_hidden_size": 32}, "state outside its cache"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ("t5", {"loader": transformers.AutoModelForSeq2SeqLM, "num_layers": 1, "d_ff": 8}, "an encoder"),
    ],
)
def test_a_model_that_cannot_be_restored_exactly_is_refused_by_name(kind, changes, cause):
    model = tiny(kind, **changes)
    with pytest.raises(KVTierError, match=rf"{kind} \({type(model).__name__}\) cannot be restored exactly.*{cause}"):
        PrefixCache(model, settings())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p, ids: p.restore(ids.repeat(2, 1)), "one prompt at a time"),
        (lambda p, ids: p.generate("a prompt"), "not str"),
        (lambda p, ids: p.generate(ids, attention_mask=(ids != ids[0, 4]).long()), "left padding"),
        (lambda p, ids: p.generate(ids, attention_mask=torch.zeros_like(ids)), "left padding"),
        (lambda p, ids: p.generate(ids, pixel_values=torch.zeros(1, 3, 4, 4)), "no image token"),
        (lambda p, ids: p.save(ids, p.model(ids).cache, stop=-1), "stop must be a whole number"),
        (lambda p, ids: p.generate(ids, position_ids=ids), "position_ids would change the KV"),
        (lambda p, ids: p.generate(ids, cache_implementation="static"), "cache_implementation"),
        (lambda p, ids: p.generate(ids, prompt_lookup_num_tokens=3), "assisted decoding"),
        (lambda p, ids: p.generate(ids, assistant_model=tiny()), "assisted decoding"),
        (lambda p, ids: p.generate(ids, is_causal=False), "is_causal.*not known to leave the KV alone"),
        (lambda p, ids: p.generate(ids, adapter_names=["a"]), "adapter_names.*not known"),
        (lambda p, ids: p.generate(ids, generation_config=GenerationConfig(dola_layers="low")), "dola_layers"),
        (lambda p, ids: (p.model.generation_config.update(token_healing=True), p.generate(ids)), "token_healing"),
        (lambda p, ids: (setattr(p.model.config, "is_causal", False), p.generate(ids)), "is_causal"),
        (lambda p, ids: p.generate(ids, attention_mask=torch.ones(1, 5)), "shape of input_ids"),
        (lambda p, ids: p.generate(ids * (ids != ids[0, 3])), "pad token"),
        (lambda p, ids: p.generate(ids, pad_token_id=ids[0, 3]), "pad token"),
        (lambda p, ids: p.generate(ids, generation_config=GenerationConfig(pad_token_id=int(ids[0, 3]))), "pad token"),
        (lambda p, ids: p.generate(ids, use_cache=False), "use_cache"),
        (lambda p, ids: (p.model.train(), p.generate(ids)), "training mode"),
        (lambda p, ids: (p.model.half(), p.generate(ids)), "weights have changed"),
        (lambda p, ids: (p.model.load_state_dict(tiny(seed=1).state_dict()), p.generate(ids)), "weights have changed"),
        (lambda p, ids: p.save(ids, transformers.DynamicCache()), "filled DynamicCache"),
        (lambda p, ids: p.save(ids, tiny(num_hidden_layers=3)(ids).cache), "DynamicCache of this model"),
        (lambda p, ids: PrefixCache(torch.nn.Linear(1, 1)), "needs a transformers model"),
    ],
)
def test_what_would_make_a_hit_wrong_is_refused(call, cause):
    with PrefixCache(tiny(), settings()) as prefixes, pytest.raises(KVTierError, match=cause):
        call(prefixes, prompt(20))
