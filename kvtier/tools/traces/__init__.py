"""Where traces come from. docs/traces.md is the reference."""

import os

from kvtier.errors import KVTierError
from kvtier.settings.quoting import shortened
from kvtier.tools.traces.fields import MAX_TOKENS
from kvtier.tools.traces.generators import GENERATORS, generate
from kvtier.tools.traces.reader import check_size, read
from kvtier.tools.traces.trace import Trace

_GENERATED = "generated:"
_GENERATED_BLOCK_TOKENS = 256
_SAMPLE_REQUESTS = 200


def load(
    source: str | os.PathLike[str], *, block_tokens: int | None = None, requests: int | None = None, seed: int = 0
) -> Trace:
    """`source` is a file, `-` for standard input, or `generated:NAME`."""
    for option, value in ("block_tokens", block_tokens), ("requests", requests):
        if value is not None and value < 1:
            raise KVTierError(f"{option} must be 1 or more, not {value}.")
    path = os.fspath(source)
    name = "standard input" if path == "-" else shortened(os.fsencode(path).decode(errors="replace"))
    if name.startswith(_GENERATED):
        return _generated(name.removeprefix(_GENERATED), block_tokens or _GENERATED_BLOCK_TOKENS, requests, seed)
    try:
        with open(0 if path == "-" else os.path.expanduser(path), "rb", closefd=path != "-") as file:
            return read(file, name, block_tokens, requests)
    except IsADirectoryError as error:
        advice = "To read the files in it as one trace, pipe them in with `cat`, and name the trace -."
        raise KVTierError(f"Cannot read the trace {name}: {error.strerror}. {advice}") from None
    except OSError as error:
        advice = f" For made-up traffic, write {_GENERATED}{name}." if name in GENERATORS else ""
        raise KVTierError(f"Cannot read the trace {name}: {error.strerror}.{advice}") from None


def _generated(name: str, block_tokens: int, requests: int | None, seed: int) -> Trace:
    if name not in GENERATORS:
        raise KVTierError(f"There is no generator named {name!r}. There are {', '.join(GENERATORS)}.")
    requests = requests or GENERATORS[name][1]
    sample = generate(name, block_tokens=MAX_TOKENS, requests=_SAMPLE_REQUESTS, seed=seed)
    check_size(f"{_GENERATED}{name}", requests, requests * int(sample.input_tokens.mean()) // block_tokens)
    return generate(name, block_tokens=block_tokens, requests=requests, seed=seed)
