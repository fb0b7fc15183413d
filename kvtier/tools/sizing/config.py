"""Reads what `--model` names: a Hugging Face config.json, or a file that lists the parts as a `KVSpec` does.

A config is sized rightly, or refused with what to give instead. Anything that had to be assumed is in the notes.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvtier.errors import KVTierError
from kvtier.settings.units import MIB
from kvtier.tensors.spec import KVSpec, Part, parts_of
from kvtier.tools.sizing.fields import DIMENSION_KEYS, hints, plain_parts
from kvtier.tools.sizing.meta_device import Finding, ask_transformers
from kvtier.tools.sizing.model import DEFAULT_DTYPE, GIVE_DIMENSIONS, ModelSize, known_dtype

_MAX_FILE_BYTES = 16 * MIB
_NESTED_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_COMPUTE_DTYPES = ("bfloat16", "float16", "float32")
_KV_QUANTIZATION = re.compile("kv_?cache_(scheme|quant|dtype)|kv_quant|quantize_kv|kv_bits|cache_quantization")
_GIVE_PARTS = (
    'Give --model a file of its parts, such as {"parts": [{"name": "kv", "layers": 8, "shape": [2, 4, 256], '
    f'"dtype": "bfloat16"}}]}}. Plain attention needs no file: {GIVE_DIMENSIONS.lower()}.'
)


def from_config(path: Path, dtype: str | None = None) -> ModelSize:
    """Size a model from a file, or from the config.json in a folder. `dtype` replaces that of its rows and windows."""
    file = path / "config.json" if path.is_dir() else path
    given = _read(file)
    if "model_type" not in given and ("parts" in given or {"model", "layers"} <= given.keys()):
        model = ModelSize(str(path), _spec_parts(given, path))
    else:
        model = _from_hugging_face(given, path, dtype)
        if not dtype and (declared := _declared_kv_dtype(given, file)):
            note = f"The checkpoint declares quantized KV, so it is sized as {declared}. --dtype changes that."
            model = replace(model.with_dtype(declared), notes=(*model.notes, note))
    return model.with_dtype(dtype) if dtype else model


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            config = json.loads(opened.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise KVTierError(
            f"Cannot read the model's config {file}: {error.strerror}. "
            "--model takes a Hugging Face config.json, its folder, or a file of parts. Nothing is downloaded."
        ) from None
    except (ValueError, RecursionError) as error:
        raise KVTierError(f"{file} is not a model's config.json: {error}.") from None
    if not isinstance(config, dict):
        raise KVTierError(f"{file} is not a model's config.json: it holds no JSON object.")
    return config


def _spec_parts(given: dict[str, Any], path: Path) -> tuple[Part, ...]:
    try:
        spec = KVSpec.model_validate({"model": "any"} | given)
    except ValidationError as error:
        raise KVTierError(f"{path} is not a KVSpec. {_first_problem(error)}.") from None
    if split := [name for name in ("tp_size", "pp_size", "dcp_size") if getattr(spec, name) > 1]:
        raise KVTierError(f"{path} has a {split[0]} above 1, so its sizes are one rank's. Give the whole model's.")
    return parts_of(spec)


def _from_hugging_face(given: dict[str, Any], path: Path, kv_dtype: str | None) -> ModelSize:
    configs = [given]
    while inner := [configs[-1][key] for key in _NESTED_CONFIGS if isinstance(configs[-1].get(key), dict)]:
        configs.append(inner[0])
    stated = [own[key] for own in reversed(configs) for key in ("dtype", "torch_dtype") if own.get(key)]
    notes = []
    if not (stated or kv_dtype):
        notes.append(f"The config names no dtype, so the KV is taken to be {DEFAULT_DTYPE}. --dtype changes that.")
    dtype = known_dtype(kv_dtype or (stated[0] if stated else DEFAULT_DTYPE))
    runs_in = stated[0] if stated and stated[0] in _COMPUTE_DTYPES else DEFAULT_DTYPE
    typed = any(own.get("model_type") for own in configs)
    found = ask_transformers(configs, runs_in) if typed else Finding(failure="it has no model_type")
    if found.unusual:
        raise KVTierError(f"Cannot size {path}: {found.failure}. {_GIVE_PARTS}")
    try:
        if found.parts:
            parts = found.parts
            _check_unread_dimensions(configs[-1], found, runs_in)
            notes += _unread_hints(configs[-1], found)
        else:
            parts = plain_parts(configs[-1] | found.fields, dtype)
            notes += [f"The model is sized from its config's fields alone, since {found.failure}."] * typed
    except (KVTierError, ValidationError) as error:
        cause = _first_problem(error) if isinstance(error, ValidationError) else str(error)
        causes = ", and ".join(filter(None, (cause, found.failure)))
        raise KVTierError(f"Cannot size {path}: {causes}. {_GIVE_PARTS}") from None
    model = ModelSize(str(path), parts, tuple(notes))
    return model if dtype == runs_in else model.with_dtype(dtype)


def _check_unread_dimensions(config: dict[str, Any], found: Finding, dtype: str) -> None:
    """Refuse a config whose size comes out differently by a dimension that transformers passes over."""
    if not (unread := sorted(key for key in DIMENSION_KEYS.intersection(found.unread) if config[key])):
        return
    try:
        stated = plain_parts(config, dtype)
    except KVTierError:
        return  # the fields alone give no size to compare with
    if sum(part.row_bytes for part in stated) != sum(part.row_bytes for part in found.parts):
        raise KVTierError(f"transformers does not read its {unread[0]} for this model, and so finds another size")


def _unread_hints(config: dict[str, Any], found: Finding) -> list[str]:
    """Refuse a config that is for a variant of its model type, with a kind of part that transformers did not find."""
    unread = {key: hint for key, hint in hints(config).items() if key in found.unread}
    for key, hint in unread.items():
        if not any(map(hint.shows_in, found.parts)):
            raise KVTierError(f"its key {key:.60} suggests {hint.of}, but transformers does not read it for this model")
    return [f"The sizes leave out what transformers does not read: {', '.join(unread)}."] if unread else []


def _declared_kv_dtype(given: dict[str, Any], file: Path) -> str | None:
    """Return FP8 if the checkpoint says that its KV is that, and refuse other kinds of quantized KV."""
    beside = file.with_name("hf_quant_config.json")  # where NVIDIA's Model Optimizer says it
    declared = dict(_kv_quantization(given | ({beside.name: _read(beside)} if beside.is_file() else {})))
    for key, value in declared.items():
        scheme = (value.get("num_bits"), value.get("type")) if isinstance(value, dict) else None
        if scheme != (8, "float") and not str(value).lower().startswith(("fp8", "float8")):
            raise KVTierError(
                f"{file} declares quantized KV ({key:.60} is {value!r:.100}), whose size depends on the engine. Give "
                "--dtype for a type of one byte or more, or give --model a file of parts, with packed bytes as uint8."
            )
    return "float8_e4m3fn" if declared else None


def _kv_quantization(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if _KV_QUANTIZATION.search(key):
            if value and str(value).lower() not in ("auto", "none", *_COMPUTE_DTYPES):
                yield key, value
        elif isinstance(value, dict) and (key in _NESTED_CONFIGS or "quant" in key or key == "compression_config"):
            yield from _kv_quantization(value)


def _first_problem(error: ValidationError) -> str:
    found = error.errors()[0]
    unknown = found["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    message = "there is no such field" if unknown else found["msg"].removeprefix("Value error, ")
    return ": ".join(filter(None, (".".join(map(str, found["loc"]))[:100], message)))
