"""The most that one call may ask for. Each is far above real use, and keeps a mistake from taking the machine."""

import operator
import sys
from typing import Any

from kvtier.errors import KVTierError

MAX_KEY_BYTES = 4096
MAX_BLOCK_BYTES = 1 << 30
MAX_KEYS = 1 << 20
"""The most keys in a batch or a chain. A `KVCache` has one for each chunk."""
MAX_TOKENS = 1 << 26
MAX_NAME_LENGTH = 4096
"""In characters, or in bytes for a digest that is given as bytes."""
MAX_MEDIA = 1 << 16
MAX_PARTS = 256
MAX_ABOUT_FIELDS = 128
MAX_STATE_BYTES = 16 << 30
MAX_NOTE_BYTES = 1 << 20


def length(values: Any) -> int:
    """Return how many items there are without touching one, or 0 if only reading them would tell."""
    try:
        return len(values)
    except TypeError:
        return 0
    except OverflowError:
        return sys.maxsize


def check_key_count(count: int) -> None:
    if count > MAX_KEYS:
        raise KVTierError(
            f"There are more keys than the limit of {MAX_KEYS:,} in one batch or chain. Use fewer, larger blocks."
        )


def check_token_count(count: int, chunk_tokens: int) -> None:
    if count > MAX_TOKENS:
        raise KVTierError(f"There are more tokens than the limit of {MAX_TOKENS:,}. Pass one prompt at a time.")
    if count // chunk_tokens > MAX_KEYS:
        raise KVTierError(
            f"{count:,} tokens make more chunks than the limit of {MAX_KEYS:,} in one chain. Raise chunk_tokens."
        )


def check_name(what: str, name: str | bytes) -> None:
    if len(name) > MAX_NAME_LENGTH:
        unit = "characters" if isinstance(name, str) else "bytes"
        raise KVTierError(
            f"{what} has {len(name):,} {unit}, more than the limit of {MAX_NAME_LENGTH:,}. Pass a digest of it."
        )


def whole_number(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if number < 0 or isinstance(value, bool):
        raise KVTierError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    return number


def check_after(after: object, *, on_gpu: bool) -> None:
    """Check a call's `after=`, without importing torch."""
    if after is None or after is False:
        return
    if not all(hasattr(after, name) for name in ("query", "synchronize", "record")):
        raise KVTierError(f"after must be a torch.cuda.Event, False or None, not {type(after).__name__}.")
    if not on_gpu:
        raise KVTierError("after= is an event, but the call's memory is not on a GPU. Wait for the event yourself.")
    if getattr(after, "device", None) is None:
        raise KVTierError("after= is an event that has not been recorded, so it marks no work. Record it first.")
