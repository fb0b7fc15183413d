"""Detects a trace's format, and maps its fields to requests. docs/traces.md lists the formats."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

from kvtier.tools.traces import fields
from kvtier.tools.traces.conversations import ConversationParser
from kvtier.tools.traces.fields import BadField, ParsedRequest, has
from kvtier.tools.traces.ids import merged, pack
from kvtier.tools.traces.records import FORMAT_HELP, JsonObjects

Record = dict[str, Any]
Parser = Callable[[Record], Iterable[ParsedRequest]]

_MOONCAKE, _BAILIAN = (512, 1000), (16, 1)  # tokens per block, and timestamp ticks per second
_TOKEN_BLOCK_TOKENS = 256

# Field names that traces of token ids use. The first of them that is in the first request is used for all.
_TOKEN_IDS = (
    *("input_token_ids", "prompt_token_ids", "input_tok_ids", "input_ids", "prompt_ids"),
    *("input_tokens", "prompt_tokens", "token_ids", "tokens", "prompt"),
)
_OUTPUTS = (
    *("output_length", "output_len", "output_toks", "output_tokens", "completion_tokens"),
    *("output_token_ids", "output_tok_ids", "output_ids", "completion_token_ids"),
)
_UNITS = {"_ns": 10**9, "_us": 10**6, "_ms": 1000, "_s": 1}
_CLOCKS = {"timestamp": 1000, "arrival_time": 1, "arrived_at": 1, "arrival": 1, "time": 1, "ts": 1, "t": 1}
_TIMES = {clock + unit: ticks for clock in _CLOCKS for unit, ticks in _UNITS.items()} | _CLOCKS
_TEXTS = ("messages", "conversations", "conversation", "body", "prompt", "text", "text_input", "turns")


class RequestParser:
    """An iterator over the requests of a file, in any supported format.

    The first request decides the format, and also `block_tokens` unless the caller gives it. `check_size` is called
    with counts of requests and blocks, and raises if they are too many to hold.
    """

    def __init__(self, records: JsonObjects, block_tokens: int | None, check_size: Callable[[int, int], None]) -> None:
        self.block_tokens, self.has_token_ids = block_tokens or 0, False
        self.notes: list[str] = []
        """Warnings about what the parser had to guess."""
        self._records, self._conversations = records, ConversationParser(check_size)
        records.compact = self._conversations.parse

    def __iter__(self) -> Iterator[ParsedRequest]:
        parse = None
        try:
            for record in self._records:
                parse = parse or self._parser(record)
                yield from parse(record)
        except BadField as error:
            raise self._records.error(str(error)) from None
        if (count := self._conversations.count) > 1:
            self.notes.append(f"its {count:,} conversations have no start times, so they all start together.")

    def _parser(self, first: Record) -> Parser:
        """Choose the parser for all records from the first record."""
        if "hash_ids" in first:
            default_tokens, ticks_per_s = _BAILIAN if "parent_chat_id" in first else _MOONCAKE
            self.block_tokens = self.block_tokens or _stated_size(first) or default_tokens
            if "timestamp" not in first:
                return partial(self._of_blocks, None)
            if (unix_ticks := _unix_ticks(first["timestamp"])) not in (None, ticks_per_s):
                self.notes.append(f"timestamp is read as Unix time, at {unix_ticks:,} to a second.")
            return partial(self._of_blocks, unix_ticks or ticks_per_s)
        if "requests" in first and "block_size" in first:
            self.block_tokens = self.block_tokens or fields.tokens(first, "block_size", 1)
            return partial(self._conversations.requests, block_tokens=self.block_tokens)
        if name := next((name for name in _TOKEN_IDS if _holds_tokens(first, name)), None):
            self.block_tokens, self.has_token_ids = self.block_tokens or _TOKEN_BLOCK_TOKENS, True
            return partial(self._of_tokens, name, *self._clock(first))
        if any(name in first for name in _TEXTS):
            raise BadField(f"the request has text, but no ids. Tokenize each whole prompt. {FORMAT_HELP}")
        raise BadField(f"the request has no hash_ids and no token ids. {FORMAT_HELP}")

    def _of_blocks(self, ticks_per_s: int | None, record: Record) -> Iterator[ParsedRequest]:
        """Parse a request that has an id for each block: Mooncake, Qwen-Bailian or a kvtier recording."""
        stated = _stated_size(record)
        if stated and stated != self.block_tokens:
            raise BadField(f"block_tokens is {stated}, but the trace is being read with {self.block_tokens}")
        yield ParsedRequest(
            _arrival_s(record, "timestamp", ticks_per_s),
            fields.tokens(record, "input_length"),
            fields.tokens(record, "output_length") if has(record, "output_length") else 0,
            fields.ids(record, "hash_ids"),
            fields.ids(record, "output_hash_ids") if stated and has(record, "output_hash_ids") else pack([]),
        )

    def _of_tokens(self, name: str, clock: str, ticks_per_s: int | None, record: Record) -> Iterator[ParsedRequest]:
        """Parse a request that has token ids in the field `name`."""
        tokens, output_tokens = fields.ids(record, name), 0
        if has(record, "attention_mask"):  # padding would count as a prefix that all prompts share
            if len(mask := fields.items(record, "attention_mask")) != len(tokens):
                raise BadField(f"attention_mask has {len(mask)} entries, but {name} has {len(tokens)}")
            tokens = pack(compress(tokens, mask))
        if output := next((output for output in _OUTPUTS if has(record, output)), None):
            output_tokens = len(record[output]) if isinstance(record[output], list) else fields.tokens(record, output)
        arrival_s = _arrival_s(record, clock, ticks_per_s)
        yield ParsedRequest(arrival_s, len(tokens), output_tokens, merged(tokens, self.block_tokens), pack([]))

    def _clock(self, first: Record) -> tuple[str, int | None]:
        """Return the name of the time field in a trace of token ids, and that field's ticks per second."""
        if (name := next((name for name in _TIMES if name in first), None)) is None:
            self.notes.append("it has no field such as timestamp_ms, so all requests arrive at once.")
            return "timestamp", None
        if name not in _CLOCKS:
            return name, _TIMES[name]
        if ticks_per_s := _unix_ticks(first[name]):
            return name, ticks_per_s
        unit = "seconds" if _CLOCKS[name] == 1 else "milliseconds"
        self.notes.append(f"{name} is read as {unit}. To say which, name it {name}_s, {name}_ms or {name}_ns.")
        return name, _CLOCKS[name]


def _unix_ticks(time: object) -> int | None:
    """If `time` is a Unix time of this century or the next in some unit, return that unit's ticks per second."""
    with suppress(TypeError, ValueError, OverflowError):
        value = float(time)  # type: ignore[arg-type]
        return next((ticks for ticks in _UNITS.values() if 10**9 <= value / ticks < 7 * 10**9), None)
    return None


def _holds_tokens(record: Record, name: str) -> bool:
    """Whether this field is a list of token ids. Some traces use the same names for a count or for text."""
    value = record.get(name)
    if not isinstance(value, list):
        return False
    return name != "prompt" or all(isinstance(item, int | float) for item in value)


def _arrival_s(record: Record, name: str, ticks_per_s: int | None) -> float:
    if ticks_per_s is not None:
        return fields.seconds(record, name, ticks_per_s)
    if has(record, name):
        raise BadField(f"this request has a {name}, but the first has none")
    return 0.0


def _stated_size(record: Record) -> int | None:
    return fields.tokens(record, "block_tokens", 1) if has(record, "block_tokens") else None
