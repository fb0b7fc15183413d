"""Streams the JSON objects of a trace file.

The file may be JSON Lines or one array, gzipped or plain, in any Unicode encoding, and it may be a pipe. At most
`MAX_RECORD_CHARACTERS` of text are held at once. An error names the line at fault.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from kvtier.errors import KVTierError

MAX_RECORD_CHARACTERS = 1 << 24
MAX_NESTING = 16
"""How deeply sub-agents may be nested in a conversation."""
FORMAT_HELP = (
    "A trace must show which prompts share a prefix: JSON Lines with hash_ids, as in Mooncake's traces, or with "
    "input_token_ids. To record one from your own traffic, set trace.path. docs/traces.md has the formats"
)

_READ_CHARACTERS = 1 << 16
_GZIP = b"\x1f\x8b"
_OTHER_COMPRESSORS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz", b"BZh9": "bzip2", b"PK\x03\x04": "zip"}
_OTHER_FORMATS = {
    r"version https://git-lfs": "this is a Git LFS pointer, not the trace. Fetch that with `git lfs pull`",
    r"(?i)<(!doctype|html)": "this is a web page, not the trace. Download the raw file",
    r"PAR1|ARROW1": f"this is Parquet or Arrow. Export it as JSON Lines. {FORMAT_HELP}",
    r'(?:"?[A-Za-z][\w ()-]*+"?[,;\t]){2}': f"this is a table, such as CSV. {FORMAT_HELP}",
}
_CONVERSATION = re.compile(r'\{.*?"requests"\s*+:\s*+\[', re.DOTALL)
_READ_HEAD_CHARACTERS, _MAX_MEMBERS, _MAX_FIELD_CHARACTERS = 1 << 16, 1000, 1000
_GAP = re.compile("[ \t\n,\ufeff]*")  # concatenated files have byte order marks between records
_decode = json.JSONDecoder().raw_decode


class _TooLong(KVTierError):
    """A JSON value is longer than `MAX_RECORD_CHARACTERS`."""


class JsonObjects:
    """An iterator over the top-level JSON objects of a file."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1
        self._item: int | None = None  # the position in a top-level array, which may all be on one line
        self._has_yielded = False
        self.compact: Callable[[Any], Any] = lambda item: item
        """Shrinks one entry of `requests`, when a conversation is too long to be parsed at once."""

    def error(self, cause: str, kind: type[KVTierError] = KVTierError) -> KVTierError:
        """Return an error that names the line on which the current object begins."""
        item = f" (item {self._item} of the array)" if self._item else ""
        return kind(f"{self._name}, line {self._line}{item}: {cause}.")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            self._source = self._as_text()
            while first := self._skip_gap():
                if first == ("]" if self._item else "["):
                    self._at, self._item = self._at + 1, None if self._item else 1
                    continue
                record, end = self._record()
                if not isinstance(record, dict):
                    raise self._not_a_request(f"a request must be a JSON object, not {brief_json(record)}")
                yield record
                self._has_yielded = True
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
        if compressor := _OTHER_COMPRESSORS.get(head):
            raise KVTierError(
                f"{self._name} is packed with {compressor}. Unpack it, or pipe it in and name the trace -."
            )
        # Invalid bytes are let through, since they may be in a field that is never read.
        return io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape")

    def _skip_gap(self) -> str:
        """Skip white space and commas. Return the next character, or "" at the end of the file."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            if gap.end() < len(self._text) or not self._read_more():
                self._advance(gap.end())
                return self._text[self._at : self._at + 1]

    def _not_a_request(self, cause: str) -> KVTierError:
        """Return the error for text that is no request.

        At the very start of a file, another file format is a likelier cause than damage, so the error tries to name it.
        """
        if self._has_yielded:
            return self.error(cause)
        head = self._text[self._at : self._at + 200]
        known = (words for pattern, words in _OTHER_FORMATS.items() if re.match(pattern, head))
        return self.error(next(known, f"{cause}. {FORMAT_HELP}"))

    def _record(self, depth: int = 0) -> tuple[Any, int]:
        """Return the next value and where it ends. An overlong conversation is read one field at a time."""
        try:
            return self._value()
        except _TooLong:
            if depth > MAX_NESTING or not _CONVERSATION.match(self._text, self._at, self._at + _READ_HEAD_CHARACTERS):
                raise
        record: dict[str, Any] = {}
        self._at += 1
        while self._skip_gap() != "}":
            name, end = self._value()
            self._advance(end)
            if self._skip_gap() != ":" or not isinstance(name, str) or len(name) > _MAX_FIELD_CHARACTERS:
                raise self.error("this is not valid JSON (a name and a colon are missing)")
            if len(record) >= _MAX_MEMBERS:
                raise self.error("a conversation has too many fields")
            self._at += 1
            if self._skip_gap() == "[" and name == "requests":
                record[name] = list(self._requests(depth + 1))
            else:
                value, end = self._value()
                self._advance(end)
                record[name] = (
                    value if len(json.dumps(value)) <= _MAX_FIELD_CHARACTERS else None
                )  # no long field is needed
        return record, self._at + 1

    def _requests(self, depth: int) -> Iterator[Any]:
        self._at += 1
        while self._skip_gap() != "]":
            item, end = self._record(depth)
            yield self.compact(item)
            self._advance(end)
        self._at += 1

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if "\0" in self._text[self._at : error.pos + _READ_CHARACTERS]:
                    raise self._not_a_request(
                        "there is binary data here or just after, and a trace is JSON text"
                    ) from None
                # No JSON token spans lines, so reading more can only cure an error on the last line.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._not_a_request(self._syntax(error)) from None
            except RecursionError:
                raise self.error("the JSON is nested too deeply") from None
            except ValueError:
                raise self.error("a number has thousands of digits") from None

    def _syntax(self, error: json.JSONDecodeError) -> str:
        if error.pos >= len(self._text.rstrip()) or error.msg.startswith("Unterminated"):
            return "the file ends in the middle of this request"
        line = self._line + self._text.count("\n", self._at, error.pos)
        found = brief_json(self._text[error.pos : error.pos + 24].partition("\n")[0])
        where = found if line == self._line else f"{found}, on line {line}"
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at {where})"

    def _read_more(self) -> bool:
        """Double the buffered text, so that a long request is parsed only a few times. Return False at the end."""
        held = len(self._text) - self._at
        if held >= MAX_RECORD_CHARACTERS:
            raise self.error(
                f"no request ends within {MAX_RECORD_CHARACTERS:,} characters, which is the limit", _TooLong
            )
        if more := self._source.read(min(max(held, _READ_CHARACTERS), MAX_RECORD_CHARACTERS - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to


def brief_json(value: object) -> str:
    """Format a value for an error message: short, and with control characters escaped."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


class _PrefixedReader(io.RawIOBase):
    """A stream that gives back the bytes that were already read from a file, and then the rest of the file."""

    def __init__(self, head: bytes, rest: IO[bytes] | gzip.GzipFile) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _peek(file: IO[bytes] | gzip.GzipFile) -> tuple[bytes, IO[bytes]]:
    """Return the first four bytes, and a stream of the whole file. A pipe cannot seek, and its `peek` may give less."""
    head = file.read(4)
    return head, io.BufferedReader(_PrefixedReader(head, file))
