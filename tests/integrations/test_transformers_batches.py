"""The prompts of a batch with left padding share blocks with single prompts, and get the model's own answers."""

import pytest
import torch

from kvtier import KVTierError
from kvtier.integrations.transformers import PrefixCache, batches
from tests.integrations.test_transformers import CHUNK, GREEDY, settings
from tests.integrations.test_transformers_hybrids import assert_right, each_family, slow
from tests.support.models import family, prompt


def padded(prompts, width=0):
    width = max(width, *(own.shape[1] for own in prompts))
    ids = torch.cat([torch.nn.functional.pad(own, (width - own.shape[1], 0)) for own in prompts])
    return ids, (ids != 0).long()


def assert_batch_right(prefixes, ids, hit_tokens, **options):
    assert_right(prefixes, ids, hit_tokens[-1], **options)
    assert [hit.tokens for hit in prefixes.last_hits] == hit_tokens


@pytest.mark.parametrize("kind", each_family(["llama", "gemma3_text", "qwen4_text"], but=["minimax_m3_vl_text"]))
def test_rows_hit_what_single_prompts_stored_and_the_reverse(kind):
    prompts = [prompt(2 * CHUNK + 5), prompt(3 * CHUNK + 2, 1), prompt(CHUNK + 7, 2), prompt(1, 3)]
    ids, mask = padded(prompts)
    with PrefixCache(family(kind), settings()) as prefixes:
        prefixes.generate(prompts[0], max_new_tokens=1)
        assert_batch_right(prefixes, ids, [2 * CHUNK, 0, 0, 0], attention_mask=mask)
        assert_right(prefixes, prompts[2], CHUNK)


@pytest.mark.parametrize("kind", [slow("llama"), "lfm2", slow("qwen4_exp_text")])
@pytest.mark.parametrize(
    ("lengths", "width", "options"),
    [([20, 20], 0, {}), ([20], 24, {}), ([20, 1], 0, {}), ([1, 1], 3, {}), ([20, 18], 0, {"num_beams": 2})],
    ids=["no padding", "one row", "one token", "only single tokens", "beams"],
)
def test_batches_of_other_shapes(kind, lengths, width, options):
    ids, mask = padded([prompt(length, seed) for seed, length in enumerate(lengths)], width)
    with PrefixCache(family(kind), settings()) as prefixes:
        for hit_tokens in ([0] * len(lengths), [length - length % CHUNK for length in lengths]):
            assert_batch_right(prefixes, ids, hit_tokens, attention_mask=mask, **options)


def test_a_row_hits_the_prefix_that_an_earlier_row_of_its_batch_computed():
    ids, mask = padded([torch.cat([prompt(2 * CHUNK), prompt(seed, seed)], 1) for seed in (2, 5)])
    with PrefixCache(family("llama"), settings()) as prefixes:
        assert_batch_right(prefixes, ids, [0, 2 * CHUNK], attention_mask=mask)


def test_control_rows_that_are_joined_in_the_wrong_place_change_the_answer(monkeypatch):
    ids, mask = padded([prompt(20), prompt(12, 1)])
    with PrefixCache(family("llama"), settings()) as prefixes:
        assert_right(prefixes, ids, 0, attention_mask=mask)
        pad = batches._padded
        monkeypatch.setattr(batches, "_padded", lambda *arguments: pad(*arguments).roll(1, -2))
        with pytest.raises(AssertionError):
            assert_right(prefixes, ids, 0, attention_mask=mask)


def test_a_model_whose_results_depend_on_padding_is_refused_only_with_padding():
    ids, mask = padded([prompt(20), prompt(12, 1)])
    with PrefixCache(family("minimax_m3_vl_text"), settings()) as prefixes:
        with pytest.raises(KVTierError, match=r"minimax_m3_vl_text .* cannot be used with padding"):
            prefixes.generate(ids, attention_mask=mask)
        assert_batch_right(prefixes, torch.cat([prompt(20), prompt(20, 1)]), [0, 0])


def test_the_cache_of_a_padded_batch_cannot_be_saved():
    ids, mask = padded([prompt(20)], 24)
    with PrefixCache(family("llama"), settings()) as prefixes, pytest.raises(KVTierError, match="has padding"):
        prefixes.save(ids, prefixes.generate(ids, attention_mask=mask, **GREEDY).cache)
