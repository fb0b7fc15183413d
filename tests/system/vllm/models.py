"""Tiny models with random weights, so that what they generate depends on their KV."""

import json
import random

import safetensors.torch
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


def save_adapter(folder, seed):
    """Write a LoRA adapter of the tiny full-attention model's keys and values, as PEFT would."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": 0.3 * torch.randn(shape)
        for layer in range(2)
        for module in config["target_modules"]
        for half, shape in (("A", (8, 128)), ("B", (64, 8)))
    }
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)
