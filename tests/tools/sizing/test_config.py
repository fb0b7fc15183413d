"""A model's size from a config's fields alone, as without transformers, and from a file of parts."""

import json
import sys

import pytest

from kvtier import KVSpec, KVTierError, Part
from kvtier.tools.sizing.config import from_config
from kvtier.tools.sizing.model import default_model, from_dimensions

GQA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
GQA |= {"torch_dtype": "bfloat16"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)

    def read(config, dtype=None, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding)
        return from_config(tmp_path, dtype)

    return read


@pytest.mark.parametrize(
    ("config", "bytes_per_token"),
    [
        (GQA, 32 * 2 * 8 * 128 * 2),
        (GQA | {"num_key_value_heads": None}, 32 * 2 * 32 * 128 * 2),
        (GQA | {"head_dim": 256}, 32 * 2 * 8 * 256 * 2),
        (GQA | {"head_dim": 192, "v_head_dim": 128}, 32 * 8 * (192 + 128) * 2),
        (GQA | {"dtype": "float32"}, 32 * 2 * 8 * 128 * 4),
        (GQA | {"transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}}, 32 * 2 * 8 * 128 * 2),
        (GQA | {"multi_query": True}, 32 * 2 * 128 * 2),
        (GQA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 32 * 576 * 2),
        (GQA | {"sliding_window": 4096, "use_sliding_window": False}, 32 * 2 * 8 * 128 * 2),
        (GQA | {"sliding_window": 4096, "layer_types": ["full_attention"] * 32}, 32 * 2 * 8 * 128 * 2),
        (
            {"dtype": "float32", "num_hidden_layers": 2, "text_config": GQA | {"torch_dtype": None}},
            32 * 2 * 8 * 128 * 4,
        ),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768, "dtype": "float16"}, 12 * 2 * 768 * 2),
    ],
)
def test_a_config_gives_the_bytes_of_a_token(read, config, bytes_per_token):
    model = read(config)
    assert (model.bytes_per_token, model.notes) == (bytes_per_token, ())


def test_a_file_its_folder_and_the_dimensions_agree(read, tmp_path):
    models = read(GQA, encoding="utf-8-sig"), from_config(tmp_path / "config.json"), from_dimensions("", 32, 8, 128)
    assert {model.bytes_per_token for model in models} == {default_model().bytes_per_token} == {131072}
    assert read(GQA, "fp8_e4m3").bytes_per_token == 65536


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"model_type": "llama"}, "fields alone, since transformers is not installed"),
        ({"torch_dtype": None}, "no dtype"),
    ],
)
def test_what_had_to_be_assumed_is_said(read, extra, words):
    (note,) = read(GQA | extra).notes
    assert words in note


def test_windows_are_sized_where_the_family_leaves_no_doubt(read):
    mistral = GQA | {"model_type": "mistral", "sliding_window": 4096}
    assert read(mistral).parts == (Part("window", 32, (2, 8, 128), "bfloat16", window=4096),)
    assert read(mistral | {"max_position_embeddings": 4096}).parts == default_model().parts
    half = read(mistral | {"model_type": "gpt_oss", "layer_types": ["sliding_attention", "full_attention"] * 16})
    assert (half.bytes_per_token, half.window_bytes) == (65536, 65536 * 4096)


def test_kv_that_the_checkpoint_declares_as_fp8_is_sized_so(read, tmp_path):
    scheme = {"num_bits": 8, "type": "float"}
    model = read(declaring := GQA | {"quantization_config": {"kv_cache_scheme": scheme}})
    assert model.bytes_per_token == 65536 and "declares quantized KV" in model.notes[0]
    assert read(declaring, "bf16").bytes_per_token == 131072
    assert read(GQA | {"quantization_config": {"kv_cache_scheme": None}}).bytes_per_token == 131072
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"kv_cache_quant_algo": "FP8"}}')
    assert read(GQA).bytes_per_token == 65536


def test_a_file_of_parts_gives_them_as_they_are(read):
    parts = (
        Part("kv", 8, (2, 4, 256), "bfloat16"),
        Part("index", 8, (128,), "bfloat16", every=4),
        Part("local", 2, (2, 1, 64), "bfloat16", window=129),
        Part("ssm", 24, (32, 128, 128), "float32", state=True),
    )
    model = read(spec := KVSpec(model="org/name", parts=parts).model_dump(mode="json"))
    assert model.parts == read({"parts": json.loads(json.dumps(model.as_json()))["parts"]}).parts == parts
    assert (model.bytes_per_token, model.window_bytes, model.state_bytes) == (33280, 65536, 48 << 20)
    assert str(model).endswith("32.5 KiB a token, and 64 KiB of windows and 48 MiB of states a checkpoint")
    narrow = read(spec, "fp8_e4m3")
    assert (narrow.bytes_per_token, narrow.window_bytes, narrow.state_bytes) == (16640, 32768, 48 << 20)
    plain = KVSpec(model="org/name", layers=32, kv_heads=8, head_dim=128, dtype="bfloat16")
    assert read(plain.model_dump(mode="json")).parts == default_model().parts


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (GQA | {"layer_types": ["linear_attention", "full_attention"] * 16}, "linear_attention.*parts.*--layers"),
        (GQA | {"layer_types": ["full_attention"]}, "not a list of 32 layers"),
        (GQA | {"model_type": "gemma3_text", "sliding_window": 1024}, "which layers.*pip install"),
        (GQA | {"swa_num_key_value_heads": 4}, "swa_num_key_value_heads suggests windows"),
        (GQA | {"sparse_attention_config": {"sparse_index_dim": 128}}, "suggests an indexer"),
        (GQA | {"num_kv_shared_layers": 4}, "suggests shared keys"),
        (GQA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 4, "type": "float"}}}, "quantized KV.*uint8"),
        ({"parts": [{"name": "kv", "layers": 1, "shape": [4], "dtype": "int8", "windw": 8}]}, "windw: there is no"),
        ({"parts": [{"name": "kv", "layers": 1, "shape": [4], "dtype": "int8"}], "tp_size": 2}, "one rank's"),
        (GQA | {"mamba_d_state": 16}, "mamba_d_state"),
        (GQA | {"num_hidden_layers": "32"}, "num_hidden_layers is '32'"),
        (GQA | {"torch_dtype": "int4"}, "int4.*--dtype"),
        ({"hidden_size": 8}, "does not give num_hidden_layers"),
        ([GQA], "no JSON object"),
    ],
)
def test_a_config_whose_size_is_not_certain_is_refused_with_the_cause(read, config, words):
    with pytest.raises(KVTierError, match=words):
        read(config)


def test_a_hub_name_and_half_the_dimensions_are_refused(tmp_path):
    with pytest.raises(KVTierError, match="Nothing is downloaded"):
        from_config(tmp_path / "org/name")
    for sizes in ((32, 8), (None, 8, 128), (32, 8, 128, 576)):
        with pytest.raises(KVTierError, match="--latent-dim"):
            from_dimensions("", *sizes)
