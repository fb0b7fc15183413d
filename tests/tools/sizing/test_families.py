"""For each family, the parts that its config gives are what a tiny model's real cache holds."""

import json

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402

from kvtier import KVTierError  # noqa: E402
from kvtier.tools.sizing.fields import plain_parts  # noqa: E402
from kvtier.tools.sizing.meta_device import find_parts  # noqa: E402
from tests.support.models import FAMILIES, family, prompt  # noqa: E402

QUICK = {"deepseek_v4", "gemma4_text", "kimi_linear", "mimo_v2_flash"}


def held_bytes(cache):
    """Return the size of all tensors in a cache, without its counters."""
    values = [value for layer in cache.layers for value in vars(layer).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    # DeepSeek-V4's keys are also its values. transformers keeps them twice, and an engine once.
    attending = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    twice = [layer.keys for layer in attending if torch.equal(layer.keys, layer.values)]
    return sum(value.nbytes for value in values if torch.is_tensor(value) and value.dim()) - sum(
        keys.nbytes for keys in twice
    )


def sized_bytes(parts, tokens):
    rows = (
        1 if part.state else min(tokens, part.window - 1) if part.window else tokens // part.every for part in parts
    )
    return sum(part.row_bytes * count for part, count in zip(parts, rows, strict=True))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in FAMILIES]
)
def test_the_parts_take_as_much_as_the_real_cache_at_each_length(kind, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = family(kind, torch.bfloat16)
    given = json.loads(model.config.to_json_string())
    found = find_parts([given], "bfloat16")
    assert found.parts, found.failure
    assert {part.dtype for part in found.parts if part.name == "recurrent"} <= {"float32"}
    for tokens in (16, 32, 64):  # most windows end between the first two
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            model(prompt(tokens), cache=cache, use_cache=True)
        assert sized_bytes(found.parts, tokens) == held_bytes(cache)
    try:
        from_fields = plain_parts(given, "bfloat16")
    except KVTierError:
        assert len(found.parts) > 1
    else:
        assert set(from_fields) == set(found.parts)
