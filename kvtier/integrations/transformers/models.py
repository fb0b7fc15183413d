"""How a transformers model is named in a `KVSpec`."""

import json
from typing import Any

import torch
from xxhash import xxh3_128

from kvtier import KVTierError

_LANDING_BYTES = 16 << 20


def model_name(model: Any) -> str:
    """Name a model by its architecture and not its path, so that a copy of the same weights elsewhere hits."""
    return f"transformers/{model.config.model_type}"


def about_model(model: Any, revision: str | None, weights: str) -> dict[str, str | None]:
    """Return the names by which an operator knows a model. `weights` is the hash that stands for it in keys."""
    name, commit = (getattr(model.config, field, None) for field in ("name_or_path", "_commit_hash"))
    return {"model": name and str(name), "revision": str(revision or commit or weights[:12]), "weights": weights[:12]}


def fingerprint(model: Any, revision: str | None) -> str:
    """Hash the configuration and, unless the caller vouches for them with a revision, the weights."""
    config = model.config.to_dict()
    name = config.pop("_name_or_path", None)
    config.pop("transformers_version", None)
    state = xxh3_128(json.dumps([config, revision and [name, revision]], sort_keys=True, default=str).encode())
    landing = torch.empty(_LANDING_BYTES, dtype=torch.uint8, device="cpu")  # reused, since new pages are slow to fill
    for name, tensor in () if revision else model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            if tensor.is_meta:
                raise KVTierError(f"The weight {name} is offloaded, so it cannot be hashed. Pass revision=.")
            state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            for data in torch.split(tensor.detach().contiguous().view(-1).view(torch.uint8), _LANDING_BYTES):
                state.update((data if data.is_cpu else landing[: len(data)].copy_(data)).numpy().data)
    return state.hexdigest()
