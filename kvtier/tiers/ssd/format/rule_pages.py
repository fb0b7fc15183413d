"""The bytes of a store's purge rules, and of the time that it has seen. No I/O."""

import struct
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import NamedTuple

from kvtier.index.tags import CENTISECOND_NS
from kvtier.keys import KEY_BYTES, NO_KEY
from kvtier.policy.purge.forgotten import FILTER_BYTES, Forgotten
from kvtier.policy.purge.rules import Kind, LogPosition, Rules, Target
from kvtier.runtime.clock import LATEST_NS, AgeClock, Anchor
from kvtier.tiers.checksums import CHECKSUM_BYTES
from kvtier.tiers.ssd.format.superblock import RULES_BYTES, RULES_LOCK, Superblock

# Sequence; epoch, floor, erased, count; the shortest and longest time to live; the anchor.
_HEADER = struct.Struct("<Q IIII II QQQ16s")
_RULE = struct.Struct("<B 16s 16s I I Q")  # the target's fields, its number, and its time
_LOCAL = 0x80  # set in the kind of a rule that no fleet was told of
_SHORT_RULE = struct.Struct("<B 4s I")  # a rule in format 1: kind, short digest, number
# Checksum seeds, which also tell the two formats apart.
_RULES_SEED, _SHORT_RULES_SEED = RULES_LOCK + (1 << 8), RULES_LOCK
_MAX_FLEETS = 4
_POSITION = struct.Struct("<8s 16s I I")  # a fleet's id, and the position in its log
# The positions; the times of the latest forgotten rule and of the latest local one; a filter of the local ones.
_FLEETS = struct.Struct(f"<{_MAX_FLEETS * _POSITION.size}s Q Q {FILTER_BYTES}s")
LAST_EPOCH = 2**32 - 3


class RulePages(NamedTuple):
    """One copy of the part of a store's header that purges and times to live use."""

    sequence: int = 0
    rules: Rules = Rules()
    shortest_cs: int = 0
    longest_cs: int = 0
    """The shortest and the longest time to live that any process has set on the store, or 0 if none has."""
    anchor: Anchor = Anchor()
    positions: Mapping[bytes, LogPosition] = {}
    """By fleet id, how far that fleet's purge log has been recorded here. Only the latest few fleets are stored."""

    def with_position(self, fleet_id: bytes, position: LogPosition) -> "RulePages":
        return self._replace(
            positions={k: at for k, at in self.positions.items() if k != fleet_id} | {fleet_id: position}
        )

    def advance(self, ages: AgeClock) -> None:
        """Bring a clock up to the time that the store has seen, if any process has set a time to live on it."""
        if self.longest_cs:
            ages.follow(self.anchor, self.longest_cs * CENTISECOND_NS)


def latest(copies: Iterable[RulePages | None]) -> RulePages | None:
    """Return the newest intact copy, or None if there is none."""
    return max(filter(None, copies), key=lambda pages: pages.sequence, default=None)


def max_rules(version: int) -> int:
    room_bytes = RULES_BYTES - _HEADER.size - CHECKSUM_BYTES
    return room_bytes // _SHORT_RULE.size if version == 1 else (room_bytes - _FLEETS.size) // _RULE.size


def encode_rules(layout: Superblock, pages: RulePages) -> bytes:
    """Return one copy. A migrated store with more rules than format 2 holds keeps them in format 1 until some go."""
    sequence, rules, shortest_cs, longest_cs, anchor, positions = pages
    counts = rules.epoch, rules.floor, rules.erased, len(rules.numbers)
    header = _HEADER.pack(sequence, *counts, shortest_cs, longest_cs, *anchor)
    if layout.version == 1 or len(rules.numbers) > max_rules(layout.version):
        listed = (_SHORT_RULE.pack(kind, digest, number) for (kind, digest, _, _), number in rules.numbers.items())
        return layout.seal(header + b"".join(listed), RULES_BYTES, _SHORT_RULES_SEED)
    latest_positions = list(positions.items())[-_MAX_FLEETS:]
    fleets = b"".join(_POSITION.pack(fleet, *at) for fleet, at in latest_positions)
    bits = rules.forgotten.bits.to_bytes(FILTER_BYTES, "little")
    header += _FLEETS.pack(fleets, rules.floor_ns, rules.forgotten.latest_ns, bits)
    listed = (
        _RULE.pack(own.kind | _LOCAL * (own in rules.local_ns), *own[1:], number, rules.times_ns.get(own, 0))
        for own, number in rules.numbers.items()
    )
    return layout.seal(header + b"".join(listed), RULES_BYTES, _RULES_SEED)


def decode_rules(layout: Superblock, pages: bytes) -> RulePages | None:
    is_short = layout.is_sealed(pages, RULES_BYTES, _SHORT_RULES_SEED)
    if not (is_short or (layout.version > 1 and layout.is_sealed(pages, RULES_BYTES, _RULES_SEED))):
        return None
    sequence, epoch, floor, erased, count, shortest_cs, longest_cs, *anchor = _HEADER.unpack_from(pages)
    if count > max_rules(1 if is_short else layout.version):
        return None
    rest, fleets, floor_ns, forgotten_ns, bits = pages[_HEADER.size :], b"", 0, 0, b""
    are_local = [False] * count
    if is_short:
        short_rules = _SHORT_RULE.iter_unpack(rest[: count * _SHORT_RULE.size])
        listed = [(kind, digest.ljust(KEY_BYTES, b"\0"), NO_KEY, 0, number, 0) for kind, digest, number in short_rules]
    else:
        fleets, floor_ns, forgotten_ns, bits = _FLEETS.unpack_from(rest)
        rows = list(_RULE.iter_unpack(rest[_FLEETS.size :][: count * _RULE.size]))
        listed, are_local = [(row[0] & ~_LOCAL, *row[1:]) for row in rows], [row[0] >= _LOCAL for row in rows]
    if (
        max(sequence, floor_ns, forgotten_ns, *anchor[:3], *(rule[-1] for rule in listed)) > 3 * LATEST_NS // 2
        or max(floor, erased) > epoch
        or any(kind > (Kind.ROOT if is_short else max(Kind)) or number > epoch for kind, *_, number, _ in listed)
    ):
        return None
    targets = [Target(Kind(kind), digest, root, depth) for kind, digest, root, depth, _, _ in listed]
    numbers = {target: rule[-2] for target, rule in zip(targets, listed, strict=True)}
    times_ns = {target: rule[-1] for target, rule in zip(targets, listed, strict=True) if rule[-1]}
    local_ns = {target: times_ns[target] for target in compress(targets, are_local) if target in times_ns}
    positions = {fleet: LogPosition(*at) for fleet, *at in _POSITION.iter_unpack(fleets) if any(fleet)}
    forgotten = Forgotten(forgotten_ns, int.from_bytes(bits, "little"))
    rules = Rules(epoch, floor, numbers, erased, local_ns, forgotten, times_ns, floor_ns)
    return RulePages(sequence, rules, shortest_cs, longest_cs, Anchor(*anchor), positions)


def first_pages(layout: Superblock) -> bytes:
    return encode_rules(layout, RulePages())
