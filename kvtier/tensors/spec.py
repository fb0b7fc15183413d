"""`KVSpec` and `Part`: everything about a model that decides what its cached bytes mean."""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass
from pydantic_core import ArgsKwargs

from kvtier.chunk_ids import RankGroup
from kvtier.errors import KVTierError
from kvtier.keys import digest
from kvtier.limits import MAX_NAME_LENGTH, MAX_PARTS
from kvtier.settings.kinds import Count

Dtype = Literal[
    "bfloat16",
    "float16",
    "float32",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "uint8",
    "int8",
]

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
_ONE_PART = ("layers", "kv_heads", "head_dim", "latent_dim", "dtype")


def dtype_name(value: object) -> str:
    name = (value.__name__ if isinstance(value, type) else str(value)).lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


_DtypeName = Annotated[Dtype, BeforeValidator(dtype_name)]
_Size = Annotated[Count, Field(ge=1)]


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Part:
    """One kind of tensor in a model's cache, in the layers that have it: rows, a window of rows, or a state."""

    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
    layers: _Size
    shape: Annotated[tuple[_Size, ...], Field(min_length=1, max_length=3)]
    """Of one row in one layer, as (kv, head, dim), (head, dim) or (dim,). For a state, of one layer's state."""
    dtype: _DtypeName
    _: KW_ONLY
    every: _Size = 1
    """How many tokens share a row. It must divide `chunk_tokens`."""
    window: Annotated[Count, Field(ge=2)] | None = None
    """How many tokens a token attends to, itself included."""
    state: bool = False
    """Whether the tensor has a fixed size and holds at one position only."""

    @model_validator(mode="before")
    @classmethod
    def _name_arguments(cls, given: object) -> object:
        """Pass positional arguments on by name, so that an error names the field and not its number."""
        if not isinstance(given, ArgsKwargs):
            return given
        named, keywords = dict(zip(("name", "layers", "shape", "dtype"), given.args, strict=False)), given.kwargs or {}
        is_valid = len(named) == len(given.args) and named.keys().isdisjoint(keywords)
        return ArgsKwargs((), named | keywords) if is_valid else given

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.every > 1) + (self.window is not None) + self.state > 1:
            raise ValueError(f"the part {self.name!r} may have only one of every, window and state")
        return self

    @property
    def is_rows(self) -> bool:
        """Whether a prefix needs all of its rows, from the first token on."""
        return self.window is None and not self.state

    @property
    def layer_bytes(self) -> int:
        """The size of one row or state in one layer."""
        return math.prod(self.shape) * _ITEM_BYTES.get(self.dtype, 1)

    @property
    def row_bytes(self) -> int:
        """The size of one row or state in all layers."""
        return self.layers * self.layer_bytes

    def dense_shape(self, rows: int) -> tuple[int, int, int, int, int]:
        """Return [layer, kv, token, head, dim] for this many rows."""
        planes, heads, dim = (1, 1, *self.shape)[-3:]
        return self.layers, planes, rows, heads, dim


class KVSpec(BaseModel):
    """The identity and the shape of a model's cache: its `parts`, or for plain attention the fields that stand for one.

    Two caches share blocks only if their specs are equal. Sizes are this rank's, not the whole model's.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    revision: str = Field(default="", max_length=MAX_NAME_LENGTH)
    """Change it whenever the weights change."""
    layers: Count | None = Field(default=None, ge=1)
    kv_heads: Count | None = Field(default=None, ge=1)
    head_dim: Count | None = Field(default=None, ge=1)
    latent_dim: Count | None = Field(default=None, ge=1)
    """For MLA, in place of `kv_heads` and `head_dim`: the width of its one latent, with the rotary part."""
    dtype: _DtypeName | None = None
    """A name or a `torch.dtype`."""
    parts: tuple[Part, ...] = Field(default=(), max_length=MAX_PARTS)
    """In place of the five fields above. `kv` and `out` then map each part's name to its tensors."""
    layout: str = Field(default="", max_length=MAX_NAME_LENGTH)
    """Names whatever else changes the bytes, such as fp8 scales or pages that a kernel arranges its own way."""
    tp_rank: Count = Field(default=0, ge=0)
    tp_size: Count = Field(default=1, ge=1)
    pp_rank: Count = Field(default=0, ge=0)
    pp_size: Count = Field(default=1, ge=1)
    dcp_rank: Count = Field(default=0, ge=0)
    """With decode context parallelism, each rank holds the rows of other tokens."""
    dcp_size: Count = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        heads, names = (self.kv_heads, self.head_dim), [part.name for part in self.parts]
        if self.parts:
            if given := [name for name in _ONE_PART if getattr(self, name) is not None]:
                raise ValueError(f"{given[0]} cannot go with parts, since each part has its own")
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two parts have the name {repeated[0]!r}")
        elif missing := [name for name in ("layers", "dtype") if getattr(self, name) is None]:
            raise ValueError(f"give {' and '.join(missing)}, or parts")
        elif any(heads) if self.latent_dim else not all(heads):
            raise ValueError("give kv_heads and head_dim, or for MLA latent_dim alone")
        for kind in ("tp", "pp", "dcp"):
            if (rank := getattr(self, f"{kind}_rank")) >= (size := getattr(self, f"{kind}_size")):
                raise ValueError(f"{kind}_rank is {rank}, but must be below {kind}_size, {size}")
        return self

    def shape(self, tokens: int, part: str | None = None) -> tuple[int, ...]:
        """Return the shape of a dense tensor of this many tokens. A spec with `parts` needs the part's name."""
        named = {own.name if self.parts else None: own for own in parts_of(self)}
        if (own := named.get(part)) is None:
            raise KVTierError(f"part is {part!r}, but must be {' or '.join(map(repr, named))}.")
        return (own.layers, *own.shape) if own.state else own.dense_shape(tokens // own.every)

    @property
    def bytes_per_token(self) -> int:
        """What the rows that a whole prefix keeps take for each token. Windows and states come beside that."""
        return math.ceil(sum(part.row_bytes / part.every for part in parts_of(self) if part.is_rows))


def parts_of(spec: KVSpec) -> tuple[Part, ...]:
    """Return a spec's parts, or the one that its other fields stand for."""
    if spec.parts:
        return spec.parts
    assert spec.layers and spec.dtype
    shape = (2, spec.kv_heads, spec.head_dim) if spec.kv_heads and spec.head_dim else (spec.latent_dim or 0,)
    return (Part("kv", spec.layers, shape, spec.dtype),)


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
            "parts": b"".join(sorted(map(_part_digest, spec.parts))) or None,
            "layout": spec.layout,
            "tp_rank": None if spec.latent_dim else spec.tp_rank,  # every rank holds the same latent
            "tp_size": spec.tp_size,
            "pp_rank": spec.pp_rank,
            "pp_size": spec.pp_size,
            "dcp_rank": spec.dcp_rank if spec.dcp_size > 1 else None,
            "dcp_size": spec.dcp_size if spec.dcp_size > 1 else None,
            "chunk_tokens": chunk_tokens,
        }
    )


def spec_fields(spec: KVSpec, chunk_tokens: int) -> dict[str, str | int]:
    """Return what `namespace_digest` covers, for people to read."""
    fields = spec.model_dump(exclude={"parts"}) | {"chunk_tokens": chunk_tokens}
    fields["parts"] = ", ".join(sorted(map(_part_text, spec.parts)))
    if spec.latent_dim:
        del fields["tp_rank"]
    return {name: value for name, value in fields.items() if value not in (None, "")}


def rank_group(spec: KVSpec, chunk_tokens: int) -> RankGroup | None:
    """Return the ranks that share each chunk with this one, if any do. Sizes differ by rank, so they are left out."""
    size = (1 if spec.latent_dim else spec.tp_size) * spec.pp_size * spec.dcp_size
    fields = {name: getattr(spec, name) for name in ("model", "revision", "dtype", "tp_size", "pp_size", "dcp_size")}
    return RankGroup(digest(fields | {"chunk_tokens": chunk_tokens}), size) if size > 1 else None


def _part_text(part: Part) -> str:
    kind = " state" if part.state else f" window {part.window}" if part.window else f" every {part.every}"
    return f"{part.name} {'x'.join(map(str, (part.layers, *part.shape)))} {part.dtype}{kind.removesuffix(' every 1')}"


def _part_digest(part: Part) -> bytes:
    return digest(
        {
            "name": part.name,
            "layers": part.layers,
            "shape": ",".join(map(str, part.shape)),
            "dtype": part.dtype,
            "every": part.every,
            "window": part.window,
            "state": int(part.state),
        }
    )
