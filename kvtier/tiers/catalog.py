"""The names that a cache gives its tiers to record, and a catalog's bytes. docs/format.md has those."""

import json
import logging
import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated

import pydantic

from kvtier.index.digests import adapter_tag
from kvtier.keys import KEY_BYTES
from kvtier.policy.catalog import Catalog, CatalogEntry, Fields, as_name, nearest_spec
from kvtier.runtime import clock

RECHECK_S = 60.0
"""How often a running cache looks whether its names are still recorded."""

_MAX_ADAPTERS = 1024
_MAX_TEXT_BYTES = 1 << 20
_NONCE_BYTES = 12

log = logging.getLogger("kvtier")

_Id = Annotated[str, pydantic.Field(pattern=f"^[0-9a-f]{{{2 * KEY_BYTES}}}$")]
_Time = Annotated[pydantic.StrictInt, pydantic.Field(ge=0, le=2**64)]
_CONTENTS = pydantic.TypeAdapter(tuple[_Time, list[tuple[_Id, _Time, bool, object]], list[tuple[object, _Time]]])


class ServedNames:
    """The names of the namespaces that one cache serves, and of its latest adapters. Any thread may add to them."""

    def __init__(self) -> None:
        self.version = 0
        """It changes whenever a name is added."""
        self._entries: dict[tuple[bytes, str], CatalogEntry] = {}
        self._tags: dict[tuple[bytes, str | bytes], tuple[bytes, int]] = {}  # by adapter: its tag, and since when

    def add(self, namespace: bytes, fields: Fields) -> None:
        fields = {name: as_name(value) if isinstance(value, str) else value for name, value in fields.items()}
        entry = CatalogEntry(namespace, fields, clock.wall_ns() // 10**9)
        if self._entries.setdefault((namespace, entry.model), entry) is entry:
            self.version += 1

    def tag(self, namespace: bytes, adapter: str | bytes | None) -> bytes:
        """Return what a namespace's blocks carry as their namespace, if they were computed with this adapter."""
        if adapter is None:
            return namespace
        if (known := self._tags.get((namespace, adapter))) is None:
            known = self._tags[namespace, adapter] = adapter_tag(namespace, as_name(adapter)), clock.wall_ns() // 10**9
            for oldest in list(self._tags)[:-_MAX_ADAPTERS]:
                self._tags.pop(oldest, None)
            self.version += 1
        return known[0]

    def catalog(self) -> Catalog:
        tags = self._tags.copy()
        adapters = {as_name(adapter): since_s for (_, adapter), (_, since_s) in tags.items()}
        return Catalog(tuple(self._entries.copy().values()), adapters, frozenset(namespace for namespace, _ in tags))

    def log_differences(self, stored: Collection[CatalogEntry]) -> None:
        """Say in which fields the specs of stored blocks differ from this cache's, if none has the same."""
        for own in {own.namespace: own for own in self.catalog().entries}.values():
            if near := nearest_spec(own, stored):
                fields = "; ".join(
                    f"{name} is {near.stored.fields.get(name)!r} there and {own.fields.get(name)!r} here"
                    for name in near.fields
                )
                log.log(
                    logging.INFO if near.is_usual else logging.WARNING,
                    "The store has no blocks with this spec of %r. The nearest stored spec differs: %s.",
                    own.model,
                    fields,
                )


def encode_catalog(catalog: Catalog, key: bytes | None) -> bytes:
    entries = [
        [own.namespace.hex(), own.recorded_s, own.namespace in catalog.with_adapters, own.fields]
        for own in catalog.entries
    ]
    text = json.dumps([catalog.tagged_since_ns, entries, list(catalog.adapters.items())], separators=(",", ":"))
    if len(text) > _MAX_TEXT_BYTES:
        return text.encode()  # too long for any catalog
    packed = zlib.compress(text.encode())
    if key is None:
        return packed
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return (nonce := os.urandom(_NONCE_BYTES)) + AESGCM(key).encrypt(nonce, packed, None)


def decode_catalog(raw: bytes, key: bytes | None) -> Catalog | None:
    """Return None for anything but an intact catalog under this key."""
    with suppress(ValueError, RecursionError, zlib.error):
        text = zlib.decompressobj().decompress(raw if key is None else _decrypted(raw, key), _MAX_TEXT_BYTES)
        tagged_since_ns, listed, adapters = _CONTENTS.validate_python(json.loads(text))
        entries = [CatalogEntry(bytes.fromhex(name), _fields(fields), at) for name, at, _, fields in listed]
        adapted = frozenset(bytes.fromhex(name) for name, _, has_adapters, _ in listed if has_adapters)
        return Catalog(tuple(entries), {str(name): at for name, at in adapters}, adapted, tagged_since_ns)
    return None


def _fields(found: object) -> Fields:
    """These are checked by hand, since pydantic refuses text with lone surrogates, which a path can have."""
    if not isinstance(found, dict) or not all(
        name.isprintable() and isinstance(value, str | int) for name, value in found.items()
    ):
        raise ValueError
    return found


def _decrypted(raw: bytes, key: bytes) -> bytes:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key).decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], None)
    except InvalidTag:
        raise ValueError from None
