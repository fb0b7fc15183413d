"""The JSON objects of a file, one at a time, however it was saved: in lines or an array, gzipped, in any Unicode."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from kvtier.errors import KVTierError

MAX_RECORD_CHARACTERS = 1 << 24

_READ_CHARACTERS = 1 << 16
_GZIP = b"\x1f\x8b"
_OTHER_PACKERS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz", b"BZh9": "bzip2", b"PK\x03\x04": "zip"}
_GAP = re.compile("[ \t\n,\ufeff]*")  # files that were joined keep their byte order marks
_decode = json.JSONDecoder().raw_decode


class Records:
    """While they are iterated, `error` names the line on which the latest begins."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._item: int | None = None  # within an array, which may lie on one line

    def error(self, cause: str) -> KVTierError:
        item = f" (item {self._item} of the array)" if self._item else ""
        return KVTierError(f"{self._name}, line {self._line}{item}: {cause}.")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            self._source = self._as_text()
            while first := self._skip_gap():
                if first == ("]" if self._item else "["):
                    self._at, self._item = self._at + 1, None if self._item else 1
                    continue
                record, end = self._value()
                if not isinstance(record, dict):
                    raise self.error(f"a request must be a JSON object, not {shown(record)}")
                yield record
                self._advance(end)
                self._item = self._item and self._item + 1
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            self._advance(len(self._text))
            kind = "text" if isinstance(error, UnicodeError) else "gzip data"
            raise self.error(f"the {kind} is damaged or cut short, here or further on ({error})") from None
        if self._item:
            raise self.error("the file ends before the array's closing ], so it may be cut short")

    def _as_text(self) -> IO[str]:
        head, file = _peek(self._file)
        if head.startswith(_GZIP):
            head, file = _peek(gzip.GzipFile(fileobj=file))
        if packer := _OTHER_PACKERS.get(head):
            raise KVTierError(f"{self._name} is packed with {packer}. Unpack it, or pipe it in and name the trace -.")
        # Stray bytes do no harm in a field that is not read.
        return io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape")

    def _skip_gap(self) -> str:
        """Return the next character that matters, or nothing at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            if gap.end() < len(self._text) or not self._read_more():
                self._advance(gap.end())
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if "\0" in self._text[self._at : error.pos + _READ_CHARACTERS]:
                    raise self.error("there is binary data here or just after, and a trace is JSON text") from None
                # No JSON token spans lines, so more text can only mend an error on the last one.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self.error(self._syntax(error)) from None
            except RecursionError:
                raise self.error("the JSON is nested too deeply") from None
            except ValueError:
                raise self.error("a number has thousands of digits") from None

    def _syntax(self, error: json.JSONDecodeError) -> str:
        if error.pos >= len(self._text.rstrip()) or error.msg.startswith("Unterminated"):
            return "the file ends in the middle of this request"
        line = self._line + self._text.count("\n", self._at, error.pos)
        found = shown(self._text[error.pos : error.pos + 24].partition("\n")[0])
        where = found if line == self._line else f"{found}, on line {line}"
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at {where})"

    def _read_more(self) -> bool:
        """Double what is held, so that a long request is parsed only a few times."""
        held = len(self._text) - self._at
        if held >= MAX_RECORD_CHARACTERS:
            raise self.error(f"no request ends within {MAX_RECORD_CHARACTERS:,} characters, which is the limit")
        if more := self._source.read(min(max(held, _READ_CHARACTERS), MAX_RECORD_CHARACTERS - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to


def shown(value: object) -> str:
    """Spell a value for a message: briefly, and with nothing that a terminal would obey."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: IO[bytes] | gzip.GzipFile) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _peek(file: IO[bytes] | gzip.GzipFile) -> tuple[bytes, IO[bytes]]:
    """Return the first four bytes, and the whole file. A pipe cannot seek, and its own `peek` may give just one."""
    head = file.read(4)
    return head, io.BufferedReader(_Rejoined(head, file))
