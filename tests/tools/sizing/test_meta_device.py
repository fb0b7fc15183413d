"""A model's parts, from transformers' own code for it."""

import json

import pytest

from kvtier import KVTierError, Part
from kvtier.settings.units import KIB, MIB
from kvtier.tools.sizing import config, meta_device

transformers = pytest.importorskip("transformers")

SMALL = {"num_hidden_layers": 2, "dtype": "bfloat16"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Size a config in this process, which spares each test the import of transformers."""
    monkeypatch.setattr(config, "ask_transformers", meta_device.find_parts)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def read(given, dtype=None):
        (tmp_path / "config.json").write_text(json.dumps(given))
        return config.from_config(tmp_path, dtype)

    return read


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt_oss", (36 * KIB, 4.5 * MIB, 0)),
        ("qwen3_5", (32 * KIB, 0, 49.5 * MIB)),
        ("gemma3", (16 * KIB, 352 * MIB, 0)),
    ],
)
def test_a_full_size_model_is_sized_from_the_defaults_of_its_class(read, family, sizes):
    model = read({"model_type": family, "dtype": "bfloat16"})
    assert (model.bytes_per_token, model.window_bytes, model.state_bytes, model.notes) == (*sizes, ())


def test_deepseek_v4_has_compressed_rows_and_one_tensor_for_keys_and_values(read):
    model = read({"model_type": "deepseek_v4", **SMALL, "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]})
    assert {(part.layers, part.shape, part.every, part.window) for part in model.parts if not part.state} == {
        (3, (1, 512), 1, 128),
        (1, (512,), 4, None),
        (1, (128,), 4, None),
        (1, (512,), 128, None),
    }


def test_a_known_language_model_is_found_in_an_unknown_wrapper(read):
    model = read({"model_type": "unheard_of", "llm_config": {"model_type": "gemma", "hidden_size": 64, **SMALL}})
    assert model.parts == (Part("kv", 2, (2, 16, 256), "bfloat16"),)


def test_dtype_leaves_the_states_alone(read):
    given = {"model_type": "qwen3_next", **SMALL, "num_hidden_layers": 4, "mamba_ssm_dtype": "float32"}
    model = read(given, "fp8_e4m3")
    assert {part.name: part.dtype for part in model.parts} == {
        "conv": "bfloat16",
        "recurrent": "float32",
        "kv": "float8_e4m3fn",
    }
    assert model.notes == ()


@pytest.mark.parametrize(
    "given",
    [
        {"model_type": "qwen3_moe", "max_window_layers": 2, "sliding_window": 4096, "use_sliding_window": False},
        {"model_type": "phi3", "sliding_window": 262144, "max_position_embeddings": 131072},
        {"model_type": "minimax_m2", "attn_type_list": [1, 1]},
    ],
)
def test_keys_that_change_nothing_leave_a_model_plain(read, given):
    model = read(given | SMALL)
    assert [part.is_rows for part in model.parts] == [True] and model.notes == ()


def test_a_dimension_that_transformers_does_not_read_must_agree_with_it(read):
    llama = {"model_type": "llama", "num_attention_heads": 32, "hidden_size": 4096, **SMALL}
    assert read(llama | {"n_kv_heads": 32}).bytes_per_token == 2 * 2 * 4096 * 2
    with pytest.raises(KVTierError, match="does not read its n_kv_heads"):
        read(llama | {"n_kv_heads": 8})


def test_a_hint_that_transformers_does_not_read_is_refused_or_noted(read):
    with pytest.raises(KVTierError, match="index_head_dim suggests an indexer"):
        read({"model_type": "llama", "index_head_dim": 128, **SMALL})
    (note,) = read({"model_type": "gpt_oss", "swa_head_dim": 32, **SMALL}).notes
    assert "swa_head_dim" in note


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"model_type": "bart"}, "has an encoder"),
        ({"model_type": "openai-gpt", "n_layer": 1}, "layer 0 keeps nothing"),
        ({"model_type": "unheard_of", "num_layers": 2, "ssm_rank": 2}, "ssm_rank.*does not know the model type"),
        ({"model_type": "gemma3_text", "num_hidden_layers": "2"}, "num_hidden_layers"),
    ],
)
def test_a_cache_that_cannot_be_accounted_for_is_refused(read, given, words):
    with pytest.raises(KVTierError, match=f"{words}.*a file of its parts"):
        read(given)


@pytest.mark.slow
def test_the_real_process_is_quiet_and_runs_no_code_from_the_models_folder(tmp_path, monkeypatch, capfd):
    for name in ("custom.py", "transformers.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    given = {"model_type": "mistral", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(given | SMALL))
    monkeypatch.chdir(tmp_path)
    model = config.from_config(tmp_path)
    assert (model.parts, model.notes) == ((Part("window", 2, (2, 8, 128), "bfloat16", window=4096),), ())
    assert capfd.readouterr() == ("", "") and not (tmp_path / "ran").exists()
