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


def tiny(kind="llama", seed=0, dtype=torch.float32, loader=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(seed)
    return loader.from_config(transformers.AutoConfig.for_model(kind, **_SIZES | changes)).to(dtype).eval()


def prompt(count, seed=0):
    return torch.randint(1, 128, (1, count), generator=torch.Generator().manual_seed(seed))
