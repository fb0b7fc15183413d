"""AES-256-GCM over payloads.

Each block has a key of its own, derived from the store's and its name, and each write a random nonce. So nothing is
counted that a crash or another process could count again, and GCM's limit of 2³² random nonces holds for each name.
The nonce of a rank's shard has 64 random bits. So for a shard, the same odds hold for 2¹⁶ writes under one name.
"""

import hmac
import os
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher as _Cipher
from cryptography.hazmat.primitives.ciphers import algorithms, modes

from kvtier.keys import Key
from kvtier.memory.buffers import MEMORY, Runs, pair

NONCE_BYTES = 12

_PIECE_BYTES = 256 << 10  # stays in the processor's cache between the two passes of a decryption
_SLACK_BYTES = 15  # older releases of cryptography want this much more room, and leave it alone


class Cipher:
    """Encrypts and decrypts batches. A block's *seal* is its nonce and then its tag. The methods block."""

    __slots__ = ("_key",)

    def __init__(self, key: bytes) -> None:
        self._key = key

    def encrypt(
        self, keys: Sequence[Key], source: Sequence[Runs], dest: Sequence[Runs], nonce_starts: Sequence[bytes] = ()
    ) -> list[bytes]:
        """Return the seals."""
        seals = []
        for key, plain, hidden, fixed in zip(keys, source, dest, nonce_starts or [b""] * len(keys), strict=True):
            nonce = fixed + os.urandom(NONCE_BYTES - len(fixed))
            encryptor = _Cipher(self._aes(key), modes.GCM(nonce)).encryptor()
            for start, target, length in pair(plain, hidden):
                encryptor.update_into(MEMORY[start : start + length], MEMORY[target : target + length + _SLACK_BYTES])
            encryptor.finalize()
            seals.append(nonce + encryptor.tag)
        return seals

    def decrypt(self, keys: Sequence[Key], seals: Sequence[bytes], blocks: Sequence[Runs]) -> list[int]:
        """Decrypt in place. Return the positions of the blocks that are not authentic."""
        forged, scratch = [], memoryview(bytearray(_PIECE_BYTES + _SLACK_BYTES))
        for position, (key, seal, runs) in enumerate(zip(keys, seals, blocks, strict=True)):
            decryptor = _Cipher(self._aes(key), modes.GCM(seal[:NONCE_BYTES], seal[NONCE_BYTES:])).decryptor()
            for address, length in runs:
                for start in range(address, address + length, _PIECE_BYTES):
                    piece = MEMORY[start : min(start + _PIECE_BYTES, address + length)]
                    piece[:] = scratch[: decryptor.update_into(piece, scratch)]
            try:
                decryptor.finalize()
            except InvalidTag:
                forged.append(position)
        return forged

    def decrypt_start(self, key: Key, seal: bytes, hidden: bytes) -> bytes:
        """Decrypt a block's first bytes. Without the rest, nothing shows that they are authentic."""
        return _Cipher(self._aes(key), modes.GCM(seal[:NONCE_BYTES])).decryptor().update(hidden)

    def _aes(self, key: Key) -> algorithms.AES:
        return algorithms.AES(hmac.digest(self._key, key, "sha256"))
