"""Tiny models with random weights, so that what they generate depends on their KV."""

import random

import torch
import transformers

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}
_KINDS = {
    "full": (transformers.LlamaConfig, {}),
    "window": (
        transformers.Gemma3TextConfig,
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 64,
            "query_pre_attn_scalar": 32,
            "tie_word_embeddings": False,
        },
    ),
    # vLLM keeps a short convolution's state in a Mamba group, and needs no compiled kernel for it.
    "state": (transformers.Lfm2Config, {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128}),
}


def save_tiny(folder, kind, seed=0):
    config, own = _KINDS[kind]
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config(**_SIZES, **own)).save_pretrained(folder)
    return str(folder)


def prompt(seed, count=200):
    return random.Random(seed).choices(range(10, 500), k=count)
