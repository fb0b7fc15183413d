"""The bfloat16 KV of a real model, for benchmarks whose result depends on the bytes.

It is computed once, which needs torch and transformers, and kept in the user's cache directory.
"""

import inspect
import os
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 1024


def real_kv(size_bytes: int) -> np.ndarray:
    """Return so many bytes of `MODEL`'s payloads of 256 tokens, repeated as needed."""
    return np.resize(payloads(MODEL, 256).view(np.uint8), size_bytes)


def payloads(model: str, block_tokens: int) -> np.ndarray:
    """Return the values' bits, with the axes [block, layer, kv, token, head, dim]."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "kvtier-benchmarks" / f"{model.replace('/', '--')}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.npy")
        np.save(unfinished, _compute(model))
        unfinished.replace(path)
    kv = np.load(path)
    return np.stack(np.split(kv, TOKENS // block_tokens, axis=2))


def _compute(model: str) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prose, code = topics["execmodel"][:3000], inspect.getsource(textwrap)
    tokens = AutoTokenizer.from_pretrained(model)(prose + code, return_tensors="pt").input_ids[:, :TOKENS]
    # Most CPUs are far faster in float32.
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).base_model
    with torch.no_grad():
        layers = network(tokens, use_cache=True).past_key_values.layers
    kv = torch.stack([torch.stack([layer.keys[0], layer.values[0]]) for layer in layers]).bfloat16()
    return kv.transpose(2, 3).contiguous().view(torch.int16).numpy().view(np.uint16)
