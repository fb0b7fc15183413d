"""`PrefixCache` with a model on a GPU."""

import pytest
import torch

from kvtier import KVTierError
from kvtier.integrations.transformers import PrefixCache, tensor_checksums
from kvtier.integrations.transformers.models import fingerprint
from tests.integrations.test_transformers import CHUNK, GREEDY, from_memory, identical, settings
from tests.integrations.test_transformers_batches import assert_batch_right, padded
from tests.integrations.test_transformers_hybrids import on_disk, turns, wiping
from tests.support.models import family, prompt, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.driver]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "gemma3_text", "qwen3_5_text", "falcon_h1"])
def test_each_turn_after_a_restart_is_identical_to_one_from_memory(store, kind, dtype):
    assert turns(family(kind, dtype).cuda(), on_disk(store)) == [True] * 3


def test_control_a_wiped_state_changes_the_logits(store, monkeypatch):
    wiping("recurrent_states", monkeypatch)
    assert turns(family("qwen3_5_text").cuda(), on_disk(store)) == [True, False, False]


@pytest.mark.parametrize("tier", ["hbm", "host"])
def test_a_hit_from_memory_is_identical_and_warns_of_nothing(tier, caplog):
    model, ids = tiny().cuda(), prompt(3 * CHUNK + 5).cuda()
    with PrefixCache(model, settings(**{tier: {"capacity": "1MiB"}})) as prefixes:
        computed, restored = (prefixes.generate(ids, **GREEDY) for _ in range(2))
        assert prefixes.last_hit.by_tier == {tier: 3 * CHUNK}
    assert identical(restored, from_memory(model, computed.cache, 3 * CHUNK, ids))
    assert not [record for record in caplog.records if record.name == "kvtier"]


def test_the_rows_of_a_padded_batch_hit():
    ids, mask = padded([prompt(2 * CHUNK + 3).cuda(), prompt(3 * CHUNK + 1, 1).cuda()])
    with PrefixCache(tiny().cuda(), settings()) as prefixes:
        assert_batch_right(prefixes, ids, [0, 0], attention_mask=mask)
        assert_batch_right(prefixes, ids, [2 * CHUNK, 3 * CHUNK], attention_mask=mask)


@pytest.mark.parametrize("vocab_size", [128, 1001], ids=["summed", "condensed first"])
@pytest.mark.parametrize("row", [0, -1])
def test_one_changed_bit_of_a_weight_is_refused(vocab_size, row):
    model, ids = tiny(vocab_size=vocab_size).cuda(), prompt(CHUNK + 1).cuda()
    with PrefixCache(model, settings()) as prefixes:
        prefixes.generate(ids, **GREEDY)
        model.lm_head.weight.data.view(torch.int32)[row, -1] ^= 1
        with pytest.raises(KVTierError, match="weights"):
            prefixes.generate(ids, **GREEDY)


def test_a_models_name_does_not_depend_on_the_card(monkeypatch):
    def name():
        (model := tiny(vocab_size=1001).cuda()).model.layers[0].self_attn.scaling *= 2
        with PrefixCache(model, settings(), revision="v1") as prefixes:
            return prefixes.cache.spec.revision

    assert fingerprint(tiny(vocab_size=300_000).cuda(), None) == fingerprint(tiny(vocab_size=300_000), None)
    own = name()
    assert tensor_checksums.multiplies_bytes(torch.device("cuda", 0)) == (
        not torch.version.hip and torch.cuda.get_device_capability(0) >= (8, 0)
    )
    monkeypatch.setattr(tensor_checksums, "multiplies_bytes", lambda _: False)
    assert name() == own
