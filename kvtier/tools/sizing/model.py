"""`ModelSize`: the parts of a whole model's cache, and what they take for each token and for each checkpoint."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import ValidationError

from kvtier.errors import KVTierError
from kvtier.settings.units import GIB, format_size
from kvtier.tensors.spec import KVSpec, Part, parts_of

DEFAULT_DTYPE = "bfloat16"
GIVE_DIMENSIONS = "Give --layers, with --kv-heads and --head-dim or with --latent-dim"


@dataclass(frozen=True, slots=True)
class ModelSize:
    """The cache of a whole model, summed over its tensor-parallel ranks."""

    name: str
    parts: tuple[Part, ...]
    notes: tuple[str, ...] = ()
    """What the user should know of how the parts were worked out."""

    def __post_init__(self) -> None:
        if any(part.row_bytes > GIB for part in self.parts if not part.state):
            raise KVTierError(
                f"{self.name} would keep over 1 GiB of KV for each token, so its dimensions must be wrong."
            )

    @property
    def bytes_per_token(self) -> int:
        """What the rows that a whole prefix keeps take for each token."""
        return KVSpec(model="any", parts=self.parts).bytes_per_token

    @property
    def window_bytes(self) -> int:
        """What the windows take at one position, once the prefix is longer than they are."""
        return sum(part.row_bytes * (part.window - part.window % 2) for part in self.parts if part.window)

    @property
    def state_bytes(self) -> int:
        """What the states take at one position."""
        return sum(part.row_bytes for part in self.parts if part.state)

    @property
    def main_part(self) -> Part:
        """The largest part among the rows, or without rows among the windows, or else among the states."""
        return max(self.parts, key=lambda part: (part.is_rows, not part.state, part.row_bytes / part.every))

    def with_dtype(self, dtype: str) -> "ModelSize":
        """Return the model with its rows and windows in another type. Engines do not quantize states with the KV."""
        name = known_dtype(dtype)
        return replace(self, parts=tuple(part if part.state else replace(part, dtype=name) for part in self.parts))

    def as_json(self) -> dict[str, Any]:
        """Return the sizes and the parts, with the dimensions of the main part beside them."""
        main = self.main_part
        heads, latent = kv_heads(main), not main.state and len(main.shape) == 1
        return {
            "name": self.name,
            "bytes_per_token": self.bytes_per_token,
            "window_bytes": self.window_bytes,
            "state_bytes": self.state_bytes,
            "layers": main.layers,
            "kv_heads": heads,
            "head_dim": heads and -(-math.prod(main.shape) // (2 * heads)),
            "latent_dim": main.shape[0] if latent else None,
            "dtype": main.dtype,
            "parts": [asdict(part) for part in self.parts],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        rows = f"{format_size(self.bytes_per_token)} a token" if self.bytes_per_token else "no rows for a whole prefix"
        sides = {"windows": self.window_bytes, "states": self.state_bytes}
        beside = " and ".join(f"{format_size(size)} of {kind}" for kind, size in sides.items() if size)
        size = f"{rows}, and {beside} a checkpoint" if beside else rows
        if len(self.parts) > 1 or not self.main_part.is_rows or self.main_part.every > 1:
            return f"{self.name} ({', '.join(map(_described, self.parts))}): {size}"
        own = self.as_json()
        heads, latent = f"{own['kv_heads']} KV heads of {own['head_dim']}", f"a latent of {own['latent_dim']}"
        return f"{self.name} ({own['layers']} layers, {heads if own['kv_heads'] else latent}, {own['dtype']}): {size}"


def kv_heads(part: Part) -> int | None:
    """Return the heads in a row of the part. A latent and a state have none."""
    return None if part.state or len(part.shape) == 1 else part.shape[-2]


def row_shape(heads: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    """Return the shape of one token's keys and values. If they differ in width, each head holds them side by side."""
    return (2, heads, key_dim) if key_dim == value_dim else (heads, key_dim + value_dim)


def named_apart(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Number the second and later parts of each name."""
    names: list[str] = []
    named = []
    for part in parts:
        names.append(part.name)
        named.append(replace(part, name=f"{part.name}_{count}") if (count := names.count(part.name)) > 1 else part)
    return tuple(named)


def from_dimensions(
    name: str,
    layers: int | None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    latent_dim: int | None = None,
    dtype: str | None = None,
) -> ModelSize:
    """Size a model from its layers, and either its KV heads and their width or its MLA latent."""
    sizes = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim, "latent_dim": latent_dim}
    if not layers or (kv_heads or head_dim if latent_dim else not (kv_heads and head_dim)):
        raise KVTierError(f"Those dimensions are not a model's. {GIVE_DIMENSIONS}.")
    spec = KVSpec.model_validate({"model": "any", "dtype": DEFAULT_DTYPE, **sizes})
    return ModelSize(name, parts_of(spec)).with_dtype(dtype or DEFAULT_DTYPE)


def default_model(dtype: str | None = None) -> ModelSize:
    return from_dimensions("Llama-3-8B", 32, 8, 128, dtype=dtype)


def known_dtype(dtype: Any) -> Any:
    try:
        return Part("any", 1, (1,), dtype).dtype
    except ValidationError as error:
        raise KVTierError(f"dtype: {error.errors()[0]['msg']}, not {dtype!r:.60}. Choose one with --dtype.") from None


def _described(part: Part) -> str:
    kind = f" for {part.window:,} tokens" if part.window else f" every {part.every} tokens" if part.every > 1 else ""
    return f"{part.name}{kind} in {part.layers} layer{'s' * (part.layers > 1)}"
