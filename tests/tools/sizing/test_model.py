"""A model's KV size, from configs shaped as the hub's are."""

import json

import pytest

from kvtier import KVTierError
from kvtier.tools.sizing.model import default_model, from_config, from_dimensions

GQA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
GQA |= {"torch_dtype": "bfloat16"}


@pytest.fixture
def read(tmp_path):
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
        ({"sliding_window": 4096}, "upper bounds"),
        ({"layer_types": ["sliding_attention", "full_attention"] * 16}, "upper bounds"),
        ({"torch_dtype": None}, "names no dtype"),
    ],
)
def test_what_the_size_leaves_out_is_said(read, extra, words):
    (note,) = read(GQA | extra).notes
    assert words in note


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (GQA | {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention.*--layers"),
        (GQA | {"mamba_d_state": 16}, "mamba_d_state"),
        (GQA | {"num_hidden_layers": "32"}, "num_hidden_layers is '32'"),
        (GQA | {"torch_dtype": "int4"}, "int4.*--dtype"),
        ({"hidden_size": 8}, "does not give num_hidden_layers"),
        ([GQA], "no JSON object"),
    ],
)
def test_a_config_that_gives_no_one_size_is_refused_with_the_cause(read, config, words):
    with pytest.raises(KVTierError, match=words):
        read(config)


def test_a_hub_name_and_half_the_dimensions_are_refused(tmp_path):
    with pytest.raises(KVTierError, match="Nothing is downloaded"):
        from_config(tmp_path / "org/name")
    for sizes in ((32, 8), (None, 8, 128), (32, 8, 128, 576)):
        with pytest.raises(KVTierError, match="--latent-dim"):
            from_dimensions("", *sizes)
