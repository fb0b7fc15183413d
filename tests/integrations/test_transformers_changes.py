"""A model that changes under a PrefixCache gives its new answer or a refusal, and never spoils the store."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

import kvtier
from kvtier import KVTierError
from kvtier.integrations.transformers import PrefixCache, device_sums
from kvtier.integrations.transformers.models import fingerprint
from kvtier.integrations.transformers.tensor_checksums import checksum
from tests.integrations.test_transformers import CHUNK, GREEDY, settings
from tests.support.models import prompt, tiny

IDS = prompt(2 * CHUNK + 3)


class Adapted(torch.nn.Module):
    """A linear layer with adapters, which keeps its switches in plain attributes as PEFT's layers do."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.deltas = torch.nn.ModuleDict({name: torch.nn.Linear(base.in_features, base.out_features) for name in "ab"})
        self.scaling, self._active, self._disabled = {"a": 1.0, "b": 1.0}, ["a"], False

    def forward(self, x):
        active = () if self._disabled else self._active
        return self.base(x) + sum(self.scaling[name] * self.deltas[name](x) for name in active)


def new_model(*, adapted=False):
    model = tiny(initializer_range=0.3)
    if adapted:
        attention(model).v_proj = Adapted(attention(model).v_proj).eval()
    return model


def attention(model):
    return model.model.layers[0].self_attn


def weight(model):
    return attention(model).k_proj.weight


def assert_right(prefixes, hit_tokens):
    got, expected = prefixes.generate(IDS, **GREEDY), prefixes.model.generate(IDS, **GREEDY)
    assert prefixes.last_hit.tokens == hit_tokens
    torch.testing.assert_close(got.logits, expected.logits, atol=1e-3, rtol=0)


WEIGHT_CHANGES = {
    "data": lambda m: weight(m).data.mul_(2),
    "inference mode": torch.inference_mode()(lambda m: weight(m).data.neg_()),
    "one element through numpy": lambda m: weight(m).detach().numpy().put(77, 3.0),
    "rows swapped": lambda m: weight(m).data.copy_(weight(m).data.flip(0)),
    "new module": lambda m: setattr(attention(m), "k_proj", torch.nn.Linear(32, 16, bias=False).eval()),
    "adapter loaded": lambda m: setattr(attention(m), "k_proj", Adapted(attention(m).k_proj).eval()),
}
SETUP_CHANGES = {
    "unsaved buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(0.5),
    "attribute": lambda m: setattr(attention(m), "scaling", 1.0),
    "module without weights": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    "configuration": lambda m: m.config.rope_parameters.update(rope_theta=50.0),
    "forward replaced": lambda m: setattr(m.model.layers[0].mlp, "forward", partial(torch.mul, other=2)),
    "adapter scaled": lambda m: attention(m).v_proj.scaling.update(a=3.0),
    "adapter switched": lambda m: setattr(attention(m).v_proj, "_active", ["b"]),
    "adapter disabled": lambda m: setattr(attention(m).v_proj, "_disabled", True),
}


@pytest.mark.parametrize("revision", [None, "v1"])
@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_changed_weights_are_refused_and_a_new_cache_gives_them_blocks_of_their_own(store, change, revision):
    model, on_disk = new_model(), settings(ssd={"path": store, "capacity": "4MiB"})
    with PrefixCache(model, on_disk, revision=revision) as prefixes:
        assert_right(prefixes, 0)
        model(IDS, cache=(past := prefixes.restore(IDS[:, :1])))
        WEIGHT_CHANGES[change](model)
        for call in (prefixes.generate, prefixes.restore, lambda ids: prefixes.save(ids, past)):
            with pytest.raises(KVTierError, match="weights have changed"):
                call(IDS)
    for each, hit_tokens in ((model, 0), (new_model(), 2 * CHUNK)):
        with PrefixCache(each, on_disk, revision=revision) as prefixes:
            assert_right(prefixes, hit_tokens)


@pytest.mark.parametrize("change", SETUP_CHANGES)
def test_a_change_outside_the_weights_has_blocks_of_its_own(store, change):
    model, original = (new_model(adapted="adapter" in change) for _ in range(2))
    on_disk = settings(ssd={"path": store, "capacity": "4MiB"})
    with PrefixCache(model, on_disk) as prefixes:
        assert_right(prefixes, 0)
        SETUP_CHANGES[change](model)
        assert_right(prefixes, 0)
        assert_right(prefixes, 2 * CHUNK)
    for each, hit_tokens in ((model, 0), (original, 2 * CHUNK)):
        with PrefixCache(each, on_disk) as prefixes:
            assert_right(prefixes, hit_tokens)


def test_a_configuration_edited_too_late_does_not_pass_for_a_model_built_from_it():
    built, edited = tiny(rms_norm_eps=0.1), tiny()
    edited.config.rms_norm_eps = 0.1
    with PrefixCache(built, settings()) as one, PrefixCache(edited, settings()) as other:
        assert one.cache.spec != other.cache.spec


def test_what_autocast_computes_is_served_only_under_autocast():
    with PrefixCache(tiny(dtype=torch.bfloat16), settings()) as prefixes:
        with torch.autocast("cpu", torch.bfloat16):
            assert_right(prefixes, 0)
        assert_right(prefixes, 0)
    with (
        PrefixCache(tiny(), settings()) as prefixes,
        torch.autocast("cpu"),
        pytest.raises(KVTierError, match="autocast"),
    ):
        prefixes.generate(IDS)


@contextmanager
def negated(model):
    weight(model).data.neg_()
    yield
    weight(model).data.neg_()


@pytest.mark.parametrize("changed", [negated, lambda _: torch.autocast("cpu")], ids=["weights", "autocast"])
def test_a_change_that_is_undone_before_the_save_is_refused_too(changed):
    with PrefixCache(model := new_model(), settings()) as prefixes:
        past = prefixes.restore(IDS)
        with changed(model):
            model(IDS, cache=past)
        with pytest.raises(KVTierError, match="from restore to save"):
            prefixes.save(IDS, past)


def test_nothing_is_stored_when_the_weights_change_during_generate():
    def change(_, scores):
        weight(model).data.mul_(2)
        return scores

    with PrefixCache(model := new_model(), settings()) as prefixes:
        prefixes.generate(IDS, max_new_tokens=2, logits_processor=[change])
        assert prefixes.cache.stats()["put"]["calls"] == 0


@pytest.mark.parametrize("revision", [None, "v1"])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", torch.float32), ("gemma", torch.bfloat16), ("gpt2", torch.float16)]
)
def test_an_unchanged_model_is_named_by_its_configuration_and_weights_alone(tmp_path, kind, dtype, revision):
    (made := tiny(kind, dtype=dtype)).save_pretrained(tmp_path)
    for model in (tiny(kind, dtype=dtype), type(made).from_pretrained(tmp_path)):
        with PrefixCache(model, kvtier.Settings(host={"capacity": "8MiB"}), revision=revision) as prefixes:
            assert prefixes.cache.spec.revision == fingerprint(model, revision)


def as_on_a_gpu(tensor, condenses=False):
    (sums := device_sums.DeviceSums(condenses=condenses)).add(tensor.view(torch.uint8))
    return sums.result().tolist()


@pytest.mark.parametrize(
    "summed",
    [lambda tensor: checksum([("", tensor)]), as_on_a_gpu, partial(as_on_a_gpu, condenses=True)],
    ids=["cpu", "gpu", "condensed"],
)
@pytest.mark.parametrize("count", [9, 300_001])
def test_the_checksum_sees_swaps_and_sign_flips_anywhere(summed, count):
    values = torch.randn(count + 1, generator=torch.Generator().manual_seed(0)).bfloat16()[1:]
    variants = [values, -values, values.flip(0), values.roll(2), values.roll(1 << 17)]
    for places in ([0], [-1], [1, 3], [3, 7]):
        variants.append(values.clone())
        variants[-1][places] *= -1
    assert len({str(summed(variant)) for variant in variants}) == len(variants)
    assert summed(values) == summed(values.clone())


def test_a_condensed_checksum_sees_a_bit_in_each_piece_of_a_tensor(monkeypatch):
    monkeypatch.setattr(device_sums, "_MAX_PRODUCT_BYTES", 20 * 4096)
    monkeypatch.setattr(device_sums, "_CONDENSED_BYTES", 2000)
    variants = [torch.zeros(100 * 4096 + 7, dtype=torch.uint8) for _ in range(23)]
    for at, variant in zip([*range(0, 100 * 4096, 5 * 4096), 100 * 4096 - 1, -1], variants, strict=False):
        variant[at] = 128
    assert len({str(as_on_a_gpu(variant, condenses=True)) for variant in variants}) == len(variants)


def test_a_condensed_checksum_keeps_no_copy_of_a_large_tensor_alive():
    (sums := device_sums.DeviceSums(condenses=True)).add(torch.zeros((1 << 20) + 6, dtype=torch.uint8))
    assert sum(own.untyped_storage().nbytes() for own in sums._condensed) == (1 << 20) // 64 + 6


def test_the_layers_of_a_quantiser_leave_the_name_alone():
    model = new_model(adapted=True)  # which stands for a quantiser's layer here
    model.config.quantization_config = {"quant_method": "example"}
    with PrefixCache(model, settings()) as prefixes:
        assert prefixes.cache.spec.revision == fingerprint(model, None)


def test_a_patch_of_a_modules_class_has_blocks_of_its_own(monkeypatch):
    with PrefixCache(new_model(), settings()) as prefixes:
        assert_right(prefixes, 0)
        for forward in (lambda _, x: x * 2), (lambda _, x: x * 3):
            monkeypatch.setattr(type(prefixes.model.model.layers[0].mlp), "forward", forward)
            assert_right(prefixes, 0)


def _add_in_place(_module, _inputs, output):
    output.add_(1)


@pytest.mark.parametrize(
    "attach",
    [
        lambda mlp: mlp.register_forward_hook(lambda _, __, output: output + 1),
        lambda mlp: mlp.register_forward_hook(_add_in_place),
        lambda mlp: mlp.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,)),
    ],
)
def test_a_hook_that_edits_is_refused_until_it_is_named(attach):
    model = new_model()
    mlp = model.model.layers[0].mlp
    with PrefixCache(model, settings()) as prefixes:
        assert_right(prefixes, 0)
        with attach(mlp):
            with pytest.raises(KVTierError, match=r"hook on layers\.0\.mlp .* adapter="):
                prefixes.generate(IDS, **GREEDY)
            named = prefixes.generate(IDS, adapter="steered", **GREEDY)
            torch.testing.assert_close(named.logits, model.generate(IDS, **GREEDY).logits, atol=1e-3, rtol=0)
        assert not mlp._forward_hooks and not mlp._forward_pre_hooks
        mlp.register_forward_hook(lambda _, __, output: output.clone())
        model.lm_head.register_forward_hook(lambda _, __, output: output * 2)
        assert_right(prefixes, 2 * CHUNK)


@pytest.mark.parametrize("off", [None, 0])
def test_every_way_to_switch_the_cache_off_is_refused(off):
    with PrefixCache(new_model(), settings()) as prefixes, pytest.raises(KVTierError, match="use_cache is"):
        prefixes.generate(IDS, use_cache=off, max_new_tokens=2)


def test_save_refuses_another_adapter_and_the_answer_of_one_beam_among_several():
    model = new_model()
    with PrefixCache(model, settings()) as prefixes:
        past = prefixes.restore(IDS, adapter="a")
        output = model.generate(IDS, cache=past, num_beams=2, max_new_tokens=CHUNK)
        with pytest.raises(KVTierError, match="another adapter="):
            prefixes.save(IDS, past)
        with pytest.raises(KVTierError, match="has 2 rows"):
            prefixes.save(output, past, adapter="a")
        assert prefixes.save(output, past, adapter="a", stop=IDS.shape[1]).tokens == 2 * CHUNK
