"""`KVSpec`: everything about a model that decides what its KV bytes mean."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kvtier.keys import digest
from kvtier.limits import MAX_NAME_LENGTH
from kvtier.settings.kinds import Count

Dtype = Literal["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]

_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "fp8_e4m3": "float8_e4m3fn",
    "float8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


def _dtype_name(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


class KVSpec(BaseModel):
    """The identity and the shape of a model's KV.

    Two caches share blocks only if their specs are equal. Sizes are this rank's, not the whole model's.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    revision: str = Field(default="", max_length=MAX_NAME_LENGTH)
    """Change it whenever the weights change."""
    layers: Count = Field(ge=1)
    kv_heads: Count | None = Field(default=None, ge=1)
    head_dim: Count | None = Field(default=None, ge=1)
    latent_dim: Count | None = Field(default=None, ge=1)
    """For MLA, in place of `kv_heads` and `head_dim`: the width of its one latent, with the rotary part."""
    dtype: Annotated[Dtype, BeforeValidator(_dtype_name)]
    """A name or a `torch.dtype`."""
    layout: str = Field(default="", max_length=MAX_NAME_LENGTH)
    """Names whatever else changes the bytes, such as fp8 scales or pages that a kernel arranges its own way."""
    tp_rank: Count = Field(default=0, ge=0)
    tp_size: Count = Field(default=1, ge=1)
    pp_rank: Count = Field(default=0, ge=0)
    pp_size: Count = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        heads = (self.kv_heads, self.head_dim)
        if any(heads) if self.latent_dim else not all(heads):
            raise ValueError("give kv_heads and head_dim, or for MLA latent_dim alone")
        for kind, rank, size in (("tp", self.tp_rank, self.tp_size), ("pp", self.pp_rank, self.pp_size)):
            if rank >= size:
                raise ValueError(f"{kind}_rank is {rank}, but must be below {kind}_size, {size}")
        return self

    def shape(self, tokens: int) -> tuple[int, int, int, int, int]:
        """Return the shape of a dense tensor of this many tokens."""
        if self.latent_dim:
            return self.layers, 1, tokens, 1, self.latent_dim
        assert self.kv_heads and self.head_dim
        return self.layers, 2, tokens, self.kv_heads, self.head_dim

    @property
    def bytes_per_token(self) -> int:
        layers, planes, _, heads, dim = self.shape(1)
        return layers * planes * heads * dim * _ITEM_BYTES.get(self.dtype, 1)


def namespace_digest(spec: KVSpec, chunk_tokens: int) -> bytes:
    # The fields are listed one by one, because a field added later must not change the keys in existing stores.
    return digest(
        {
            "model": spec.model,
            "revision": spec.revision,
            "layers": spec.layers,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "latent_dim": spec.latent_dim,
            "dtype": spec.dtype,
            "layout": spec.layout,
            "tp_rank": None if spec.latent_dim else spec.tp_rank,  # every rank holds the same latent
            "tp_size": spec.tp_size,
            "pp_rank": spec.pp_rank,
            "pp_size": spec.pp_size,
            "chunk_tokens": chunk_tokens,
        }
    )
