"""Grouping a cache's calls into the requests of a trace.

A caller who uses `request` does the grouping itself. For other callers, a get begins a request, and a put joins the
recent one whose prompt it stores or continues. A line therefore stays open for a while after its last call.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvtier.index.block_index import ABSENT
from kvtier.keys import NO_KEY, Chain, Key, LazyKeys
from kvtier.runtime import clock
from kvtier.tiers.stack import TierStack

IDLE_S = 60.0
MAX_LINES, MAX_KEYS = 4096, 1 << 17

_MAX_CANDIDATES = 64


@dataclass(eq=False, slots=True)
class Line:
    """One request, as it will be written to the trace."""

    arrival_s: float
    active_s: float
    keys: list[Key]
    """The keys of the prompt, and then those of the decode blocks that were put."""
    input_tokens: int
    tokens: int
    """The prompt's and the output's."""
    stored: int = 0
    """How many leading blocks it has found or put."""
    got: int | None = None
    """Where its last call ended, if that was a get."""
    running: bool = False

    @property
    def tail(self) -> Key:
        return self.keys[-1] if self.keys else NO_KEY


class Journal:
    """Groups calls into lines. Each call covers the blocks from `first` to `stop` of a chain of `tokens` tokens."""

    def __init__(
        self,
        block_tokens: int,
        tiers: TierStack,
        held_until: Callable[[Sequence[Key]], int],
        write: Callable[[Line], None],
    ) -> None:
        self._block_tokens, self._tiers, self._held_until, self._write = block_tokens, tiers, held_until, write
        self._open: dict[Line, None] = {}  # in order of arrival
        self._by_key: dict[Key, Line] = {}  # the latest that has it
        self._by_tail: dict[Key, list[Line]] = {}
        self._key_count = 0

    def begin(self, keys: Sequence[Key], tokens: int) -> Line:
        line = self._add(keys, tokens)
        line.running = True
        self._make_room()
        return line

    def end(self, line: Line, keys: Sequence[Key], tokens: int) -> None:
        line.running, line.tokens, line.active_s = False, max(tokens, line.tokens), clock.now_s()
        if line in self._open:
            self._extend(line, keys)
            line.stored = len(line.keys)
            self._make_room()
        else:
            line.keys = max(line.keys, list(keys), key=len)
            self._write(line)

    def get(self, chain: Chain, tokens: int, first: int, stop: int) -> None:
        if not chain.linked:
            for key in chain.keys:
                self._get([key], self._block_tokens, 0, 1)
        elif before := self._ancestors(chain.keys):
            self._get(
                [*before, *chain.keys], tokens + len(before) * self._block_tokens, len(before), len(before) + stop
            )
        elif tokens:
            self._get(chain.keys, tokens, first, stop)

    def put(self, chain: Chain, tokens: int, first: int, stop: int, decode_from: int | None) -> None:
        if not chain.linked:
            for key in chain.keys:
                self._put([key], self._block_tokens, 0, 1, decode_from)
        elif decode_from is not None:
            self._put(LazyKeys.leading(chain.keys, stop), tokens, first, stop, decode_from)
        elif chain.keys:
            self._put(chain.keys, tokens, first, stop, None)

    def idle(self) -> list[Line]:
        before_s = clock.now_s() - IDLE_S
        return [line for line in self._open if line.active_s <= before_s and not line.running]

    def retire(self, line: Line) -> None:
        """Let no later call join a line. One that is running is written when it ends."""
        self._remove(line)
        if not line.running:
            self._write(line)

    def close(self) -> None:
        for line in list(self._open):
            self.retire(line)

    def _get(self, keys: Sequence[Key], tokens: int, first: int, stop: int) -> None:
        near = self._ending_at(keys[first - 1]) + self._ending_at(keys[-1]) if first else []
        line = next((line for line in near if line.got == first), None)
        if line is not None and self._extend(line, keys):
            line.input_tokens = line.tokens = max(tokens, line.tokens)
        else:
            line = self._add(keys, tokens)
        line.stored, line.got, line.active_s = self._held_until(keys), stop, clock.now_s()
        self._make_room()

    def _put(self, keys: Sequence[Key], tokens: int, first: int, stop: int, decode_from: int | None) -> None:
        if 0 < first < len(keys):
            self._root_fragment(keys, first)
        prompt_tokens = tokens if decode_from is None else decode_from * self._block_tokens
        has_prompt = decode_from is None or decode_from > first
        line = self._putter(keys, first)
        if line is None and not has_prompt:
            line = next(iter(self._ending_at(NO_KEY)), None)  # a prompt of less than a block
        elif line is not None and has_prompt and line.input_tokens < line.tokens < prompt_tokens:
            line = None  # a prompt that takes in an answer is the next turn
        if line is None or not self._extend(line, keys):
            if not keys or (first and not has_prompt):
                return  # its request has been written, and a second line would replay as a hit
            line = self._add(keys, prompt_tokens)
        elif has_prompt and line.tokens == line.input_tokens:
            line.input_tokens = max(prompt_tokens, line.input_tokens)
        line.tokens, line.stored = max(tokens, line.tokens), max(stop, line.stored)
        line.got, line.active_s = None, clock.now_s()
        self._make_room()

    def _putter(self, keys: Sequence[Key], first: int) -> Line | None:
        """Return the line that a put belongs to. One that rewrites blocks which a line stored is another request's."""
        if not keys:
            return None
        near = self._ending_at(keys[-1])
        if within := self._by_key.get(keys[-1]):
            near.append(within)
        if owing := next((line for line in near if line.stored < len(keys)), None):
            return owing
        shorter = (self._by_tail[key][-1] for key in reversed(keys) if key in self._by_tail)
        for line in itertools.chain(near[:1], shorter):
            if (stored := min(line.stored, len(keys))) <= first or self._is_held(keys[stored - 1]):
                return line
        return None

    def _root_fragment(self, keys: Sequence[Key], first: int) -> None:
        """Give its prefix to the line of a get that began mid-chain and missed, and so looked like a whole prompt."""
        fragment = self._by_key.get(keys[first])
        if fragment is not None and fragment.got is not None and fragment.keys[0] == keys[first]:
            self._remove(fragment)
            whole = [*keys[:first], *fragment.keys]
            self._get(whole, len(whole) * self._block_tokens, first, len(whole))

    def _ancestors(self, keys: Sequence[Key]) -> list[Key]:
        """Return the keys before a get's first. The get may not name them, but a tier that has its block knows them."""
        for tier in self._tiers:
            if slots := tier.blocks.stored(keys[:1]):
                return [tier.blocks.table.key(slot) for slot in reversed(tier.blocks.tree.lineage(slots[0])[1:])]
        return []

    def _is_held(self, key: Key) -> bool:
        return any(found.state != ABSENT for found in self._tiers.survey([key]))

    def _ending_at(self, key: Key) -> list[Line]:
        """Return the lines whose last key this is, the latest first."""
        return self._by_tail.get(key, [])[:-_MAX_CANDIDATES:-1]

    def _add(self, keys: Sequence[Key], tokens: int) -> Line:
        now_s = clock.now_s()
        self._open[line := Line(now_s, now_s, list(keys), tokens, tokens)] = None
        self._index(line, line.keys)
        return line

    def _extend(self, line: Line, keys: Sequence[Key]) -> bool:
        """Return False if these keys go further than the line, but not on from its end."""
        known = len(line.keys)
        if len(keys) > known and (not known or keys[known - 1] == line.tail):
            self._drop_tail(line)
            line.keys += keys[known:]
            self._index(line, keys[known:])
        return len(line.keys) >= len(keys)

    def _index(self, line: Line, new_keys: Sequence[Key]) -> None:
        self._by_key.update(dict.fromkeys(new_keys, line))
        self._by_tail.setdefault(line.tail, []).append(line)
        self._key_count += len(new_keys)

    def _remove(self, line: Line) -> None:
        del self._open[line]
        self._drop_tail(line)
        self._key_count -= len(line.keys)
        by_key = self._by_key
        for key in line.keys:
            if by_key.get(key) is line:
                del by_key[key]

    def _drop_tail(self, line: Line) -> None:
        (lines := self._by_tail[line.tail]).remove(line)
        if not lines:
            del self._by_tail[line.tail]

    def _make_room(self) -> None:
        while len(self._open) > MAX_LINES or (self._key_count > MAX_KEYS and len(self._open) > 1):
            self.retire(next(iter(self._open)))
