"""Shortening an engine's configuration to what a store's catalog has room for."""

from collections.abc import Mapping

from kvtier import digest

_MAX_FIELDS, _MAX_NAME_LENGTH, _MAX_LENGTH = 96, 64, 40


def short_fields(fields: Mapping[str, str | bytes | None]) -> dict[str, str | int | None]:
    """Replace each long value with a short hash of it, which still shows that the field has changed."""

    def short(value: str | bytes) -> str:
        if isinstance(value, bytes):
            return value.hex()[:12]
        return value.strip("'") if len(value) <= _MAX_LENGTH else f"hash {digest({'value': value}).hex()[:8]}"

    given = [(name[:_MAX_NAME_LENGTH], short(value)) for name, value in fields.items() if value is not None]
    return dict(given[:_MAX_FIELDS])
