"""Tiny models of real architectures, with random weights."""

import torch
import transformers

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# A family gets those of these that its configuration has. With the default range of weights, a state barely matters.
_IF_KNOWN = {
    "head_dim": 8,
    "initializer_range": 0.2,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **{f"{kind}_intermediate_size": 16 for kind in ("moe", "shared", "dense", "shared_expert", "moe_shared_expert")},
    **{f"linear_{size}": 8 for size in ("head_dim", "key_head_dim", "value_head_dim")},
    **{f"linear_num_{heads}": 2 for heads in ("heads", "key_heads", "value_heads")},
}


def _layers(*kinds):
    return {
        "layer_types": [kind if kind == "conv" else f"{kind}_attention" for kind in kinds],
        "num_hidden_layers": len(kinds),
    }


_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
}
# With few heads many scores are zero, and which of those tokens an indexer picks then depends on the shape of the step.
_INDEXER = {"index_topk": 12, "index_head_dim": 8, "index_n_heads": 16}
_SLIDING = _layers("sliding", "full") | {"sliding_window": 22}
_SHARING = (
    _SLIDING
    | _layers("sliding", "full", "sliding", "full")
    | {
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 128,
        "hidden_size_per_layer_input": 4,
    }
)
_LINEAR = _layers("linear", "full", "linear")

FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {},
    "glm4_moe": {},
    "minimax_m2": {},
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "mistral": {"sliding_window": 22},
    "gpt_oss": _SLIDING | {"sliding_window": 10},
    "gemma3_text": _SLIDING,
    "gemma3n_text": _SHARING | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARING | {"global_head_dim": 16},
    "llama4_text": {"attention_chunk_size": 28, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
    "mimo_v2_flash": _SLIDING | {"head_dim": 12, "v_head_dim": 8},
    "olmo3": _SLIDING | {"sliding_window": 11},
    "qwen3_next": _LINEAR,
    "qwen3_5_text": _LINEAR,
    "kimi_linear": _LINEAR | _LATENT,
    "nemotron_h": {
        "num_hidden_layers": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
        "use_mamba_kernels": False,
    },
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "lfm2": _layers("conv", "full"),
    "deepseek_v32": _LATENT | _INDEXER,
    "glm_moe_dsa": _LATENT | _INDEXER,
    "minimax_m3_vl_text": _layers("indexed", "indexed")
    | {"index_head_dim": 8, "index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 3, "rotary_dim": 4},
    "deepseek_v4": _layers("sliding", "compressed_sparse", "heavily_compressed")
    | _INDEXER
    | {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "sliding_window": 22,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 8,
        "o_lora_rank": 8,
        "o_groups": 2,
    },
    "qwen4_text": {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "indexer_n_heads": 2,
        "indexer_head_dim": 16,
        "indexer_budget": 12,
        "hc_lowrank": 4,
    },
    # Its n-gram embedding keeps token ids as a state.
    "qwen4_exp_text": _LINEAR
    | {"hc_lowrank": 4, "ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 64}
    | {"split_ngram_parts": 1, "eos_token_id": 2}
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 12, "indexer_compress_ratio": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "n_groups": 1, "chunk_size": 8},
}
"""For each family that docs/transformers.md lists, what makes a tiny model that still has all of its kinds of layer."""

IMAGE_TOKEN = 127


def tiny(kind="llama", seed=0, dtype=torch.float32, loader=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(seed)
    return loader.from_config(transformers.AutoConfig.for_model(kind, **_SIZES | changes)).to(dtype).eval()


def family(kind, dtype=torch.float32, **changes):
    """Return a tiny model of one of `FAMILIES`. It is built in `dtype`, so what it keeps in float32 stays so."""
    config = transformers.AutoConfig.for_model(kind, **_family_sizes(kind) | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_vision(kind):
    """Return a tiny LLaVA, whose 16 x 16 images take 16 tokens, or a Qwen3-VL or Qwen3.5."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}
    if kind.startswith("qwen"):
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
        tower |= {"temporal_patch_size": 1} | ({"deepstack_visual_indexes": [0]} if kind == "qwen3_vl" else {})
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        text = _family_sizes("qwen3" if kind == "qwen3_vl" else "qwen3_5_text") | {"rope_parameters": rope}
    else:
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        text = _family_sizes("llama")
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower)
    config.image_token_id = IMAGE_TOKEN
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def prompt(count, seed=0):
    return torch.randint(1, 128, (1, count), generator=torch.Generator().manual_seed(seed))


def _family_sizes(kind):
    known = transformers.AutoConfig.for_model(kind).to_dict()
    return _SIZES | {name: size for name, size in _IF_KNOWN.items() if name in known} | FAMILIES[kind]
