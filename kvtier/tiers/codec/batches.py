"""Encoding and decoding a tier's batches: on the loop if they are short, and else on the threads, in fair order."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from kvtier.errors import KVTierError
from kvtier.keys import Contents, Key, fold_keys
from kvtier.memory.buffers import HostBuffers, leading_runs
from kvtier.memory.copier import Copier
from kvtier.memory.relay import CHECKING, UNKNOWN, WHOLE, Delivery, Gate, Places, StagingBuffers
from kvtier.policy.compression import Compression
from kvtier.runtime import clock
from kvtier.runtime.workers import stays_on_the_loop
from kvtier.stored_sizes import stored_sizes
from kvtier.tiers import packing
from kvtier.tiers.checksums import HAS_XXH3
from kvtier.tiers.codec import passes
from kvtier.tiers.codec.passes import DELIVERED, FAILED, NONCE_BYTES, SEAL_BYTES, Onward, Secrets
from kvtier.transfer.flow import Flow


class Encoding(NamedTuple):
    """What has to be kept beside a batch's stored bytes to read them again, column by column."""

    checksums: Sequence[int]
    savings: Sequence[int]
    seals: bytes = b""
    """One after the other. There are none without encryption."""


class Codec:
    """The codec of one drive or server. With a `key`, it encrypts."""

    def __init__(self, copier: Copier, compression: Compression, key: bytes | None) -> None:
        self.compression, self.key = compression, key
        self._copier = copier
        self.is_native = HAS_XXH3 and (key is None or passes.HAS_AES)

    def packs(self, contents: Contents) -> bool:
        has_vectors = self.is_native and packing.VECTORS is not None
        return self.compression.packs(contents.dtype, clock.now_s(), has_vectors=has_vectors)

    async def checksums(self, keys: Sequence[Key], blocks: HostBuffers, flow: Flow) -> list[int]:
        """Return the checksums of blocks that are stored as they are. A cancel waits for that."""
        arguments = None, blocks.runs, blocks.sizes, fold_keys(keys), None, None
        function = self._version(passes.encode_blocks)
        if stays_on_the_loop(sum(blocks.sizes), flow.size_bytes):
            return function(*arguments)[: len(keys)]
        return (await self._copier.cpu.run_uninterrupted(function, *arguments, keep=blocks))[: len(keys)]

    async def encode(
        self, keys: Sequence[Key], room: StagingBuffers, raw_bytes: int | None, flow: Flow, nonce_starts: bytes = b""
    ) -> Encoding:
        """Leave the blocks' stored form in their room. They are packed if `raw_bytes`, their headers' size, is given.

        `nonce_starts` has the same number of bytes for each block, with which its nonce has to begin.
        """
        count, size_bytes, secrets = len(keys), sum(room.sizes), None
        if self.key is not None:
            secrets = Secrets(self.key, b"".join(keys), _new_seals(count, nonce_starts))
        arguments = room.source, room.runs, room.sizes, fold_keys(keys), raw_bytes, secrets
        function, queue = self._version(passes.encode_blocks), self._copier.queues["host_copy"]
        if stays_on_the_loop(size_bytes, flow.size_bytes):
            with room.loan():
                results = function(*arguments)
        else:
            async with queue.turn(size_bytes, flow):
                with room.loan():
                    results = await self._copier.cpu.run_uninterrupted(function, *arguments, keep=(room, secrets))
        if not results:
            raise KVTierError("OpenSSL failed to encrypt a block, so nothing of its batch was stored.")
        if packing_ns := results[-1]:
            self.compression.packing.note(size_bytes, packing_ns / 1e9, clock.now_s())
        return Encoding(results[:count], results[count:-1], bytes(secrets.seals) if secrets else b"")

    async def decode(
        self,
        seeds: Sequence[int],
        names: Callable[[], Iterable[Key]],
        encoding: Encoding,
        room: HostBuffers,
        flow: Flow,
        source: tuple[Places, object] | None = None,
    ) -> list[int]:
        """Verify and restore blocks, and return the positions of those that fail. Their room then has any bytes.

        The stored bytes are in their room, or at a `source`, which comes with its owner. Those of `ReadBuffers` are
        delivered if their chain allows. Blocks without seals are not decrypted, and `names` is not called.
        """
        size_bytes, secrets = sum(room.sizes), self._secrets(names(), encoding) if encoding.seals else None
        arguments = source and source[0], room.runs, room.sizes, seeds, encoding.checksums, encoding.savings, secrets
        function, delivery = self._version(passes.decode_blocks), getattr(room, "delivery", None)
        if stays_on_the_loop(size_bytes, flow.size_bytes):
            with _Offer(delivery, WHOLE) as offer:
                offer.results = function(*arguments, offer.onward)
        else:
            if delivery is not None:
                await delivery.wait_for_turn()
            async with self._copier.queues["host_copy"].turn(size_bytes, flow):
                with _Offer(delivery, CHECKING) as offer:
                    keep = room, source, secrets, offer.onward, delivery and delivery.owner
                    offer.results = await self._copier.cpu.run_uninterrupted(
                        function, *arguments, offer.onward, keep=keep
                    )
        return self._failures(offer.results, room, encoding)

    def decode_at_once(
        self, seeds: Sequence[int], names: Iterable[Key], encoding: Encoding, room: HostBuffers, places: Places
    ) -> bool:
        """`decode` a short chain from its room to these places, on this thread. Return whether all of it is intact."""
        secrets, onward = self._secrets(names, encoding), Onward(places, False, Gate([WHOLE]), Gate([CHECKING]))
        arguments = None, room.runs, room.sizes, seeds, encoding.checksums, encoding.savings, secrets, onward
        return not self._failures(self._version(passes.decode_blocks)(*arguments), room, encoding)

    def decrypt_start(self, name: Key, seal: bytes, hidden: bytes) -> bytes:
        """Decrypt a block's header. Without the rest of the block, nothing shows that it is authentic."""
        from kvtier.tiers.codec import cipher

        assert self.key is not None
        return cipher.decrypt_start(self.key, name, seal, hidden)

    def _secrets(self, names: Iterable[Key], encoding: Encoding) -> Secrets | None:
        if self.key is None or not encoding.seals:
            return None
        return Secrets(self.key, b"".join(names), bytearray(encoding.seals))

    def _failures(self, results: list[int], room: HostBuffers, encoding: Encoding) -> list[int]:
        """Note how long a pass took to unpack, and return the positions that failed."""
        *results, unpacking_ns = results
        if unpacking_ns:
            unpacked_bytes = sum(compress(room.sizes, encoding.savings))
            self.compression.unpacking.note(unpacked_bytes, unpacking_ns / 1e9, clock.now_s())
        return [position for position, result in enumerate(results) if result == FAILED] if FAILED in results else []

    def _version(self, function: Callable[..., list[int]]) -> Callable[..., list[int]]:
        return function if self.is_native else getattr(function, "__wrapped__", function)


class _Offer:
    """Takes up a delivery for one pass, if the gate before it says at least `needed`."""

    def __init__(self, delivery: Delivery | None, needed: int) -> None:
        self.results: list[int] = []
        self.onward: Onward | None = None
        self._delivery = delivery
        if delivery is not None and delivery.before[0] >= needed and (keeps := delivery.begin()) is not None:
            self.onward = Onward(delivery.places, keeps, delivery.before, delivery.own)

    def __enter__(self) -> "_Offer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.onward is not None and self._delivery is not None:
            if self.onward.own[0] == CHECKING:
                self.onward.own[0] = UNKNOWN
            self._delivery.end(self.results[:-1].count(DELIVERED))


def stored_part(room: HostBuffers, savings: Sequence[int]) -> HostBuffers:
    """Return the part of each block's room that its stored bytes take."""
    if not any(savings):
        return room
    sizes = stored_sizes(room.sizes, savings)
    pairs = zip(room.runs, sizes, strict=True)
    runs = [leading_runs(own, size) if own[1:] else ((own[0][0], size),) for own, size in pairs]
    return HostBuffers(runs, sizes, room, room.padded)


def _new_seals(count: int, nonce_starts: bytes) -> bytearray:
    seals = bytearray(count * SEAL_BYTES)
    rows = np.frombuffer(seals, np.uint8).reshape(count, SEAL_BYTES)
    rows[:, :NONCE_BYTES] = np.frombuffer(os.urandom(count * NONCE_BYTES), np.uint8).reshape(count, -1)
    if nonce_starts:
        rows[:, : len(nonce_starts) // count] = np.frombuffer(nonce_starts, np.uint8).reshape(count, -1)
    return seals
