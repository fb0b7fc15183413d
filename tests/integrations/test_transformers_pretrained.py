"""GPT-Neo 125M, with its trained weights. Every second layer of it attends to a window of 256 tokens."""

import pytest
import torch
import transformers

import kvtier
from kvtier.integrations.transformers import PrefixCache
from tests.integrations.test_transformers import GREEDY, identical
from tests.integrations.test_transformers_hybrids import cut_back, wiping

pytestmark = pytest.mark.slow

NAME = "EleutherAI/gpt-neo-125m"
CHUNK = 64


def with_sliding_cache(model):
    """Make the local layers keep only their window. transformers keeps all of their tokens, and masks the old ones."""
    config = model.config
    config.sliding_window = config.window_size
    config.layer_types = [
        {"global": "full_attention", "local": "sliding_attention"}[k] for k in config.attention_layers
    ]
    for block in model.transformer.h:
        attention = block.attn.attention

        # The model makes one mask for all layers, as wide as the whole prompt.
        def attend(query, key, value, mask=None, attend=attention._attn):
            return attend(query, key, value, None if mask is None else mask[..., -key.shape[-2] :])

        attention._attn = attend
    return model


def test_a_trained_model_with_windows_continues_from_the_ssd_as_from_memory(store, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    log = "".join(f"On day {day} the keeper of the lighthouse counted {day * 7 % 23} ships. " for day in range(1, 29))
    first = tokenizer(log, return_tensors="pt").input_ids
    second = torch.cat([first, tokenizer("On day 29 the keeper of the", return_tensors="pt").input_ids], 1)
    edge, options = first.shape[1] // CHUNK * CHUNK, GREEDY | {"pad_token_id": tokenizer.eos_token_id}
    assert model.config.window_size < edge < first.shape[1] < edge + CHUNK - 16
    published = model.generate(second, **options)
    model = with_sliding_cache(model)
    settings = kvtier.Settings(chunk_tokens=CHUNK, ssd={"path": store, "capacity": "256MiB"})
    with PrefixCache(model, settings) as prefixes:
        prefixes.generate(first, **options | {"max_new_tokens": 1})
        assert [(part.layers, part.window) for part in prefixes.cache.spec.parts] == [(6, None), (6, 256)]
    with PrefixCache(model, settings) as prefixes:
        restored = prefixes.generate(second, **options)
        assert prefixes.last_hit.by_tier == {"ssd": edge}
        wiping("kv.1", monkeypatch)
        wiped = prefixes.generate(second, **options)
    past = cut_back(model, first, transformers.DynamicCache(config=model.config), first.shape[1], edge)
    assert past.layers[1].keys.shape[-2] == 255
    assert identical(restored, model.generate(second, cache=past, **options))
    assert torch.equal(restored.sequences, published.sequences)
    torch.testing.assert_close(restored.logits, published.logits, atol=1e-3, rtol=0)
    assert "lighthouse" in tokenizer.decode(restored.sequences[0, second.shape[1] :])
    assert (wiped.logits[0] - restored.logits[0]).abs().max() > 1
