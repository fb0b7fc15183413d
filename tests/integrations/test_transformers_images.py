"""Prompts with images: each image is part of the keys from its first token on, and positions survive a restore."""

import pytest
import torch

import kvtier.integrations.transformers as integration
from kvtier import KVTierError
from kvtier.integrations.transformers import PrefixCache
from tests.integrations.test_transformers import CHUNK, GREEDY, identical, settings
from tests.integrations.test_transformers_batches import assert_batch_right, padded
from tests.integrations.test_transformers_hybrids import assert_right, on_disk, slow
from tests.support.models import IMAGE_TOKEN, prompt, with_vision

KINDS = ["llava", "qwen3_vl"]
IMAGE = torch.full((1, 16), IMAGE_TOKEN)


def text(count, seed=0):
    return prompt(count, seed).clamp(max=IMAGE_TOKEN - 1)


def joined(*pieces):
    return torch.cat(pieces, 1)


def images(kind, ids, *seeds, grid=(1, 8, 8)):
    """Return what a processor would for random images of 16 tokens each."""
    shape = (64, 48) if "qwen" in kind else (1, 3, 16, 16)
    pixels = torch.cat([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    others = {"image_grid_thw": torch.tensor([grid] * len(seeds)), "mm_token_type_ids": (ids == IMAGE_TOKEN).long()}
    return {"pixel_values": pixels, "suppress_tokens": [0, IMAGE_TOKEN]} | (others if "qwen" in kind else {})


@pytest.mark.parametrize("kind", [*KINDS, slow("qwen3_5")])
def test_an_image_in_a_later_turn_leaves_the_earlier_turns_a_hit(store, kind):
    model = with_vision(kind)
    with PrefixCache(model, on_disk(store)) as prefixes:
        first = assert_right(prefixes, text(2 * CHUNK + 3), 0, suppress_tokens=[0, IMAGE_TOKEN])
        second = joined(first, IMAGE, text(CHUNK, 1))
        second = assert_right(prefixes, second, 2 * CHUNK, **images(kind, second, 1))
    # A new model has no offset of positions from the turns before.
    with PrefixCache(with_vision(kind), on_disk(store)) as prefixes:
        third = joined(second, text(3, 2))
        assert_right(prefixes, third, 4 * CHUNK, **images(kind, third, 1))
        assert prefixes.last_hit.by_tier == {"ssd": 4 * CHUNK}
        assert_right(prefixes, third, 2 * CHUNK, **images(kind, third, 2))
        fourth = joined(third, IMAGE, text(2, 3))
        assert_right(prefixes, fourth, 4 * CHUNK, **images(kind, fourth, 1, 3))
        assert_right(prefixes, first, 2 * CHUNK)


@pytest.mark.parametrize("kind", [slow("llava"), "qwen3_vl", slow("qwen3_5")])
@pytest.mark.parametrize(
    ("after", "options"), [(2, {}), (0, {}), (2, {"prefill_chunk_size": 3}), (2, {"num_beams": 2})]
)
def test_a_hit_may_end_inside_an_image(kind, after, options):
    ids = joined(text(CHUNK + 7), IMAGE, text(after, 1))
    with PrefixCache(with_vision(kind), settings()) as prefixes:
        for hit_tokens in (0, 2 * CHUNK):
            assert_right(prefixes, ids, hit_tokens, **images(kind, ids, 1), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_after_an_image_is_identical_to_one_from_memory_and_skips_the_encoder(kind):
    model, ids, encoded = with_vision(kind), joined(text(3), IMAGE, text(CHUNK + 2, 1)), []
    inputs = images(kind, ids, 1)
    with PrefixCache(model, settings()) as prefixes:
        prefixes.generate(ids, **inputs, **GREEDY)
        encoder = model.model.visual if "qwen" in kind else model.model.vision_tower
        with encoder.register_forward_hook(lambda *_: encoded.append(1)):
            restored = prefixes.generate(ids, **inputs, **GREEDY)
    assert (prefixes.last_hit.tokens, encoded) == (2 * CHUNK, [])
    past = model.generate(ids, **inputs, **GREEDY | {"max_new_tokens": 1}).cache
    past.crop(2 * CHUNK - ids.shape[1])
    assert identical(restored, model.generate(ids, cache=past, suppress_tokens=inputs["suppress_tokens"], **GREEDY))


def test_control_the_positions_of_text_after_an_image_are_wrong(monkeypatch):
    ids = joined(text(3), IMAGE, text(CHUNK + 2, 1))
    with PrefixCache(with_vision("qwen3_vl"), settings()) as prefixes:
        assert_right(prefixes, ids, 0, **(inputs := images("qwen3_vl", ids, 1)))
        monkeypatch.setattr(integration, "position_ids", lambda *_: torch.arange(ids.shape[1])[None])
        with pytest.raises(AssertionError):
            assert_right(prefixes, ids, 2 * CHUNK, **inputs)


def test_the_same_pixels_miss_in_another_grid_or_without_token_types():
    ids = joined(text(3), IMAGE, text(2, 1))
    with PrefixCache(with_vision("qwen3_vl"), settings()) as prefixes:
        assert_right(prefixes, ids, 0, **(inputs := images("qwen3_vl", ids, 1)))
        assert_right(prefixes, ids, 0, **images("qwen3_vl", ids, 1, grid=(1, 4, 16)))
        assert_right(prefixes, ids, CHUNK, **inputs)
        with pytest.raises(KVTierError, match="mm_token_type_ids"):
            prefixes.generate(ids, **inputs | {"mm_token_type_ids": None})


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_may_have_rows_with_two_images_one_and_none(kind):
    prompts = [joined(text(2), IMAGE, text(1), IMAGE, text(2)), text(20, 1), joined(text(5, 2), IMAGE, text(3))]
    prompts.insert(0, text(1))
    ids, mask = padded(prompts)
    with PrefixCache(with_vision(kind), settings()) as prefixes:
        assert_right(prefixes, prompts[3], 0, **images(kind, prompts[3], 3))
        assert_batch_right(prefixes, ids, [0, 0, 0, CHUNK], attention_mask=mask, **images(kind, ids, 1, 2, 3))
        assert_right(prefixes, prompts[1], 2 * CHUNK, **images(kind, prompts[1], 1, 2))


def test_text_in_a_loop_of_ones_own_does_not_take_the_offset_of_an_earlier_image():
    model, ids, with_image = with_vision("qwen3_vl"), text(3 * CHUNK + 1), joined(text(1, 1), IMAGE, text(1))
    with PrefixCache(model, settings()) as prefixes:
        prefixes.generate(ids[:, : CHUNK + 1], max_new_tokens=1)
        prefixes.generate(with_image, max_new_tokens=1, **images("qwen3_vl", with_image, 1))
        model(ids[:, CHUNK:], cache=(past := prefixes.restore(ids)))
        prefixes.save(ids, past)
        assert_right(prefixes, ids, 3 * CHUNK)


def test_a_changed_setup_has_blocks_of_its_own_and_still_hits_before_an_image():
    model, ids = with_vision("llava"), joined(text(CHUNK + 1), IMAGE, text(1))
    with PrefixCache(model, settings()) as prefixes:
        assert_right(prefixes, ids, 0, **images("llava", ids, 1))
        model.model.language_model.layers[0].self_attn.scaling = 1.0
        assert_right(prefixes, ids[:, : CHUNK + 1], 0)
        assert_right(prefixes, ids, CHUNK, **images("llava", ids, 1))


def test_a_model_whose_image_tokens_see_each_other_is_refused_only_with_images(monkeypatch):
    model, ids = with_vision("llava"), joined(text(CHUNK + 1), IMAGE, text(1))
    forward = model.model.language_model.forward

    def mixing(inputs_embeds, **others):
        is_image = inputs_embeds.shape[1] >= IMAGE.shape[1]
        return forward(inputs_embeds=inputs_embeds + is_image * inputs_embeds.flip(1), **others)

    monkeypatch.setattr(model.model.language_model, "forward", mixing)
    with PrefixCache(model, settings()) as prefixes, pytest.raises(KVTierError, match="later tokens of an image"):
        prefixes.generate(ids, **images("llava", ids, 1))


@pytest.fixture(scope="module")
def qwen():
    with PrefixCache(with_vision("qwen3_vl"), settings()) as prefixes:
        yield prefixes


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p, ids, given: p.restore(ids), "restore and save cannot see"),
        (lambda p, ids, given: p.generate(ids, **given | {"pixel_values": None}), "pixel_values is missing"),
        (lambda p, ids, given: p.generate(ids, **given | {"pixel_values": [1]}), "must be a tensor"),
        (lambda p, ids, given: p.generate(ids, **given | {"image_grid_thw": ids[0, :3]}), "a row of sizes"),
        (lambda p, ids, given: p.generate(ids, **given | {"mm_token_type_ids": ids * 0}), "must be 1 at the image"),
        (lambda p, ids, given: p.generate(ids, **images("qwen", ids, 1, 2)), r"make \[16\] tokens, but have \[8\]"),
        (lambda p, ids, given: p.generate(ids, **images("qwen", ids, 1, 2, 3)), "do not fit 3 images"),
        (lambda p, ids, given: p.generate(own := ids.roll(9), **images("qwen", own, 1)), "not next to each other"),
        (lambda p, ids, given: p.generate(own := ids[:, :-2], num_beams=2, **images("qwen", own, 1)), "end in an"),
        (lambda p, ids, given: p.generate(ids, pixel_values_videos=torch.ones(1)), "pixel_values_videos would change"),
        (lambda p, ids, given: p.generate(ids, mm_encoder_outputs={}), "mm_encoder_outputs cannot be used"),
    ],
)
def test_images_that_cannot_be_keyed_are_refused(qwen, call, cause):
    ids = joined(text(3), IMAGE, text(2))
    with pytest.raises(KVTierError, match=cause):
        call(qwen, ids, images("qwen", ids, 1))
    assert qwen.cache.stats()["put"]["calls"] == 0
