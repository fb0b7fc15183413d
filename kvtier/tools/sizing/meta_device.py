"""Finds a model's parts by running transformers' own code for it on torch's meta device, where tensors have no data.

That takes no weights and almost no memory, and sees what a config does not say: defaults, shared layers, wider heads.
Whatever the cache holds is accounted for, or the model is not sized. Only code that transformers ships is run, and it
runs in a process of its own, which is offline, has a time limit, and keeps its import noise to itself.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kvtier.errors import KVTierError
from kvtier.tensors.spec import Part
from kvtier.tools.sizing.model import named_apart, row_shape

_TOKENS = 256
"""The length of the prompt. A part that has a row for every few tokens must have a whole number of rows in it."""
_TIMEOUT_S = 120
_STATES = {"conv_states": "conv", "recurrent_states": "recurrent", "compression_tails": "tail"}
_COMPRESSED = "compressed_states"
_NOT_CACHE = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation")
"""Config keys that name other code or kernels to load. None of them changes the shape of the cache."""


@dataclass(frozen=True, slots=True)
class Finding:
    """What transformers makes of a config: the model's parts, or why it gave none."""

    parts: tuple[Part, ...] = ()
    failure: str = ""
    unusual: bool = False
    """Whether the failure is that the cache is of an unknown kind, so that the config's fields would mislead."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The language model's config with the defaults of its class, if transformers has a class for it."""
    unread: tuple[str, ...] = ()
    """The keys of the language model's config that its code in transformers never mentions."""


def ask_transformers(configs: list[dict[str, Any]], dtype: str) -> Finding:
    """Run `find_parts` in a new process."""
    if importlib.util.find_spec("transformers") is None:
        return Finding(failure="transformers is not installed (pip install 'kvtier[transformers]')")
    # The current directory may be the model's, with code in it. So it is searched only if kvtier itself is there.
    own = Path(__file__).resolve().parents[3]
    paths = [path for path in map(os.path.realpath, sys.path) if path != os.getcwd() or path == str(own)]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command, question = [sys.executable, "-P", "-m", __name__], json.dumps([configs, dtype]).encode()
    try:
        done = subprocess.run(command, input=question, capture_output=True, env=env, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Finding(failure=f"transformers did not build the model in {_TIMEOUT_S} s")
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Finding(failure=f"transformers stopped with status {done.returncode} ({last_words:.200})")
    found = json.loads(done.stdout.splitlines()[-1])
    parts = tuple(Part(**part) for part in found["parts"])
    return Finding(parts, found["failure"], found["unusual"], found["fields"], tuple(found["unread"]))


def find_parts(configs: list[dict[str, Any]], dtype: str) -> Finding:
    """Size the first of the `configs`, each nested in the one before, whose `model_type` transformers knows."""
    import transformers

    library, classes = f"transformers {transformers.__version__}", transformers.CONFIG_MAPPING
    given = next((own for own in configs if str(own.get("model_type")) in classes), None)
    if given is None:
        return Finding(failure=f"{library} does not know the model type {configs[0].get('model_type')!r:.60}")
    fields: dict[str, Any] = {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(_without_other_code(given)))
            whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        config = whole.get_text_config(decoder=True)
        fields = json.loads(config.to_json_string(use_diff=False))
        if getattr(whole, "is_encoder_decoder", False):
            raise KVTierError("it has an encoder")
        return Finding(_parts(whole, config, dtype), fields=fields, unread=_unread(configs[-1], whole, config))
    except Exception as error:  # a model's code may raise anything at a config that is wrong for it
        cause = " ".join(str(error).split()) or type(error).__name__
        return Finding(
            failure=f"{library} cannot size it ({cause:.200})", unusual=isinstance(error, KVTierError), fields=fields
        )


def _without_other_code(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_other_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _NOT_CACHE
    }


def _parts(whole: Any, config: Any, dtype: str) -> tuple[Part, ...]:
    """Run a prompt through the language model of `config`, or through the `whole` if it cannot be built alone."""
    import torch
    import transformers

    shared: set[int] = set()

    class MeasuredCache(transformers.DynamicCache):
        """A cache that notes the layers whose keys and values are one tensor, which an engine holds once."""

        def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            if keys is values:
                shared.add(layer_idx)
            return super().update(keys, values, layer_idx, *args, **kwargs)

    built = config if type(config) in transformers.MODEL_MAPPING else whole
    auto: Any = transformers.AutoModel
    with torch.device("meta"), torch.no_grad():
        # The other ways to run experts read the router's choices, which the meta device does not have.
        options = {"attn_implementation": "eager", "experts_implementation": "batched_mm", "trust_remote_code": False}
        model = auto.from_config(built, dtype=getattr(torch, dtype), **options).eval()
        cache = MeasuredCache(config=config)
        model(torch.zeros(1, _TOKENS, dtype=torch.long), cache=cache, use_cache=True)
    counts: Counter[Part] = Counter()
    for at, layer in enumerate(cache.layers):
        own = list(_layer_parts(layer, config.per_layer_config[at], at in shared))
        if not own and not isinstance(layer, transformers.cache_utils.DummyLayer):
            raise KVTierError(f"layer {at} keeps nothing in the cache for a prompt of text")
        counts.update(own)
    return named_apart(replace(part, layers=layers) for part, layers in counts.items())


def _layer_parts(layer: Any, config: Any, keys_are_values: bool) -> Iterator[Part]:
    """Yield a part of one layer for each tensor in a layer's cache, and one for its keys and values together."""
    held = dict(_tensors(layer))
    if (keys := held.pop(("keys", ""), None)) is not None:
        window = getattr(layer, "sliding_window", None)
        if keys.dim() != 4 or keys.shape[2] != min(_TOKENS, (window or _TOKENS + 1) - 1):
            raise KVTierError(f"its keys for {_TOKENS} tokens have the shape {list(keys.shape)}")
        values = held.pop(("values", ""), None)
        _, heads, _, key_dim = keys.shape
        value_dim = 0 if values is None or keys_are_values else values.shape[3]
        shape = row_shape(heads, key_dim, value_dim)
        if rank := getattr(config, "kv_lora_rank", None):
            # Engines keep MLA's latent, also where transformers expands it into heads.
            shape = (key_dim + value_dim if heads == 1 else rank + config.qk_rope_head_dim,)
        if window and window >= getattr(config, "max_position_embeddings", window + 1):
            window = None  # no prompt is long enough for it to slide
        yield Part("window" if window else "kv", 1, shape, keys.dtype, window=window)
    for (kind, name), tensor in held.items():
        shape = tuple(tensor.shape[1:])
        if kind == _COMPRESSED and _TOKENS % shape[0] == 0:
            yield Part(name, 1, shape[1:], tensor.dtype, every=_TOKENS // shape[0])
        elif kind == "compression_tails":  # a compressor has one head
            yield Part(f"{name}_{_STATES[kind]}", 1, (1, *shape), tensor.dtype, state=True)
        elif kind in _STATES and not tensor.is_floating_point():  # such as token ids for an n-gram embedding
            yield Part(_STATES[kind], 1, (tensor.nbytes,), "uint8", state=True)
        elif kind in _STATES:
            yield Part(_STATES[kind], 1, shape, tensor.dtype, state=True)
        else:
            raise KVTierError(f"its cache holds {kind} of the shape {list(tensor.shape)}, which kvtier does not know")


def _tensors(layer: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yield a layer's tensors by attribute and key, without its counters."""
    import torch

    for kind, value in vars(layer).items():
        named = value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {"": value}
        for name, tensor in named.items():
            if isinstance(tensor, torch.Tensor) and tensor.dim() and (tensor.numel() or kind == _COMPRESSED):
                yield (kind, str(name)), tensor


def _unread(given: dict[str, Any], *configs: Any) -> tuple[str, ...]:
    folders = {Path(sys.modules[type(config).__module__].__file__ or "").parent for config in configs}
    source = "".join(file.read_text("utf-8") for folder in folders for file in folder.glob("*.py"))
    return tuple(key for key in given if key not in source)


if __name__ == "__main__":
    print(f"\n{json.dumps(asdict(find_parts(*json.load(sys.stdin))))}")
