"""What a cache may return, must return, and must have erased. It knows only what the callers did and were told."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tests.trust.simulation.drive import SECTOR

POISON = b"\xee" * 8
"""Fills a caller's buffers as soon as the call is over."""

_MARK = 0x4B56  # the top of each word of a payload, above its version and its place


@dataclass(eq=False)
class Chain:
    namespace: str
    tenant: str
    keys: list
    sizes: list
    linked: bool

    def names(self):
        return [(self.namespace, self.tenant, key) for key in self.keys]


@dataclass
class Version:
    """One block of one put. No two have a word in common."""

    number: int
    chain: Chain
    position: int
    born_s: float = math.inf
    """By when its life has begun."""
    settled: float = math.inf
    """The event from which a purge that begins has to cover it."""
    purged: bool = False
    erased: bool = False

    def payload(self):
        size_bytes = self.chain.sizes[self.position]
        words = np.arange(-(-size_bytes // 8), dtype=np.uint64) + np.uint64(_MARK << 48 | self.number << 24)
        return words.tobytes()[:size_bytes]


@dataclass
class Purge:
    covers: object
    began: int
    ended: float = math.inf


@dataclass
class Claim:
    chain: Chain
    process: object
    began: int
    ended: float = math.inf
    flushed: bool = False


@dataclass
class Model:
    now_s: object
    ttl_s: float
    encrypted: bool
    problems: list = field(default_factory=list)
    checked: Counter = field(default_factory=Counter)
    honest: bool = True
    """Until the drive reports success for what it did not do. Then nothing is sure to be kept, or to be erased."""
    readable: bool = True
    """Until a read fails. A process gives up what it cannot read."""

    def __post_init__(self):
        self._events = itertools.count(1)
        self._versions, self._purges, self._claims = [None], [], []
        self._first_put_s, self._torn, self._excused, self._all_excused = {}, {}, set(), 0

    def event(self):
        return next(self._events)

    def require(self, condition, problem):
        if not condition:
            self.problems.append(f"at {self.now_s():.4f} s: {problem}")

    def new_versions(self, chain):
        for position, name in enumerate(chain.names()):
            self._first_put_s.setdefault(name, self.now_s())
            self._versions.append(Version(len(self._versions), chain, position))
        return self._versions[-len(chain.keys) :]

    def settle(self, versions):
        for version in versions:
            version.born_s, version.settled = min(version.born_s, self.now_s()), min(version.settled, self.event())

    def check_buffer(self, chain, position, data, filled, began_s):
        """One that was not reported as filled is untouched, zeroed or right all the same."""
        if not filled and data == bytes(len(data)):
            return
        name, word = chain.names()[position], int.from_bytes(data[:8], "little")
        number = word >> 24 & 0xFFFFFF
        version = self._versions[number] if word >> 48 == _MARK and 0 < number < len(self._versions) else None
        if version is None or version.chain.names()[version.position] != name or version.payload() != data:
            self.require(False, f"wrong bytes for {name}")
        elif filled:
            self.checked["hits"] += 1
            self.require(not version.purged, f"purged version {number} of {name} was served")
            self.require(began_s <= version.born_s + self.ttl_s + 1e-3, f"expired version {number} was served")

    def begin_purge(self, covers):
        self._purges.append(purge := Purge(covers, self.event()))
        return purge

    def note_recorded(self, purge):
        """A purge that could not erase on every drive still keeps its blocks from being served."""
        self.checked["unerased_purges"] += 1
        for version in self._covered(purge):
            version.purged = True

    def end_purge(self, purge):
        purge.ended = self.event()
        for version in self._covered(purge):
            version.purged = version.erased = True

    @property
    def has_unfinished_purge(self):
        return any(purge.ended == math.inf for purge in self._purges)

    def _covered(self, purge):
        return [v for v in self._versions[1:] if v.settled < purge.began and purge.covers(v.chain, v.position)]

    def check_erased(self, image, older_than_s=math.inf):
        words = np.frombuffer(image, np.uint64)[:: SECTOR // 8]
        numbers = np.unique(words[words >> np.uint64(48) == _MARK] >> np.uint64(24) & np.uint64(0xFFFFFF)).tolist()
        found = [self._versions[number] for number in numbers if 0 < number < len(self._versions)]
        if self.encrypted:  # two bytes of ciphertext may match the mark, but not a whole sector
            found = [version for version in found if len(whole := version.payload()) > 16 and whole[:SECTOR] in image]
            self.require(not found, "an encrypted store holds plaintext")
        elif self.honest:
            self.checked["erasures"] += 1
            for version in found:
                self.require(not version.erased, f"purged version {version.number} is still in the store")
                is_late = self.now_s() - version.born_s > older_than_s
                self.require(not is_late, f"expired version {version.number} is still in the store")

    def claim(self, chain, process):
        self._claims.append(claim := Claim(chain, process, self.event()))
        return claim

    def excuse(self, names):
        """Eviction may take a flushed block."""
        self._excused.update(names)

    def excuse_torn(self, names, writer):
        """A copy that a power cut tore makes another process's pass for waste, until a call has read it."""
        for name in names:
            self._torn.setdefault(name, []).append((self.event(), writer))

    def excuse_all(self):
        self._all_excused = self.event()

    def owed(self):
        """Return the chains of which some blocks were flushed, and have had no reason to go since."""
        claims = [claim for claim in self._claims if claim.flushed and claim.began > self._all_excused]
        return list({claim.chain: claim for claim in claims}.values()) if self.honest and self.readable else []

    def check_kept(self, claim, each, away):
        """`away` has the names of the blocks that were written to a drive which is not mounted."""
        chain = claim.chain
        for position, name in enumerate(chain.names()):
            purged = any(purge.ended > claim.began and purge.covers(chain, position) for purge in self._purges)
            aged = self.now_s() - self._first_put_s[name] > 0.95 * self.ttl_s
            torn = any(at > claim.began and writer is not claim.process for at, writer in self._torn.get(name, ()))
            if purged or aged or torn or name in self._excused or name in away or claim.began < self._all_excused:
                if chain.linked:
                    return
            else:
                self.checked["flushed_blocks"] += 1
                self.require(each[position], f"flushed block {name} was lost")
