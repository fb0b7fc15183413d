"""An encryption key, and where it comes from. No message may quote it."""

import base64
import hmac
import importlib.util
import os
import re
from pathlib import Path
from typing import Self

from kvtier.errors import KVTierError
from kvtier.settings import FlashSettings, SharedSettings
from kvtier.settings.variables import KEY_VARIABLES

_KEY_BYTES, _MAX_FILE_BYTES = 32, 1024
_HEX, _BASE64 = re.compile(rb"[0-9a-fA-F]{64}"), re.compile(rb"[\w+/-]{43}=")
_TEXT = re.compile(rb"[\s!-~]*")  # a password or half a key. One random key in 10¹³ looks like that
_MAKE_ONE = "`openssl rand -hex 32` makes one."


class Secret:
    """A key, and the name of the file or variable that it came from."""

    __slots__ = ("_key", "source")

    def __init__(self, key: bytes, source: str) -> None:
        self._key, self.source = key, source

    @classmethod
    def find(cls, settings: FlashSettings | SharedSettings) -> Self | None:
        """Return the key of the section's `key_file`, else that of its variable, else None. This blocks."""
        if settings.key_file is not None:
            source = f"{_section(settings)}.key_file"
            content = _read(settings.key_file, source)
        elif source := _variable(settings):
            content = os.fsencode(os.environ[source])
        else:
            return None
        text = content.removeprefix(b"\xef\xbb\xbf").strip()
        if _HEX.fullmatch(text):
            key = bytes.fromhex(text.decode())
        elif _BASE64.fullmatch(text):
            key = base64.urlsafe_b64decode(text)
        elif len(content) == _KEY_BYTES and not _TEXT.fullmatch(content):
            key = content
        else:
            raise KVTierError(f"{source} does not hold a key of 32 bytes, raw or in hex or base64. {_MAKE_ONE}")
        if importlib.util.find_spec("cryptography") is None:
            raise KVTierError(f"{source} asks for encryption. Install kvtier with its extra: kvtier[encryption].")
        return cls(key, source)

    def derive(self, purpose: bytes, owner: bytes) -> bytes:
        return hmac.digest(self._key, b"kvtier " + purpose + owner, "sha256")

    def key_check(self, owner: bytes) -> bytes:
        """Return what a store or a fleet keeps, to know this key again."""
        return self.derive(b"check", owner)[:16]


def is_given(settings: FlashSettings) -> bool:
    return settings.key_file is not None or bool(_variable(settings))


def _section(settings: FlashSettings | SharedSettings) -> str:
    return "ssd" if isinstance(settings, FlashSettings) else "shared"


def _variable(settings: FlashSettings | SharedSettings) -> str:
    return next((name for name in os.environ if name.upper() in KEY_VARIABLES[_section(settings)]), "")


def _read(path: Path, source: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise KVTierError(f"{source} cannot be read: {error.strerror}. It is the path of a file.") from None
