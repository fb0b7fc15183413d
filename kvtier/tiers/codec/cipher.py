"""AES-256-GCM over payloads, in place. The C module does the same with the OpenSSL that `hashlib` has loaded.

Each block has a key of its own, derived from the store's and its name, and each write a random nonce. So nothing is
counted that a crash or another process could count again, and GCM's limit of 2³² random nonces holds for each name.
The nonce of a rank's shard has 64 random bits. So for a shard, the same odds hold for 2¹⁶ writes under one name.
"""

import hmac

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from kvtier.keys import Key
from kvtier.memory.buffers import MEMORY, Runs

NONCE_BYTES = 12

_PIECE_BYTES = 256 << 10  # stays in the processor's cache until it is copied back


def encrypt(key: bytes, name: Key, seal: memoryview, runs: Runs) -> None:
    """The seal has its nonce, and gets its tag."""
    encryptor = Cipher(_aes(key, name), modes.GCM(bytes(seal[:NONCE_BYTES]))).encryptor()
    _apply(encryptor, runs)
    seal[NONCE_BYTES:] = encryptor.tag


def decrypt(key: bytes, name: Key, seal: memoryview, runs: Runs) -> bool:
    """Return whether the block is authentic."""
    mode = modes.GCM(bytes(seal[:NONCE_BYTES]), bytes(seal[NONCE_BYTES:]))
    try:
        _apply(Cipher(_aes(key, name), mode).decryptor(), runs)
    except InvalidTag:
        return False
    return True


def decrypt_start(key: bytes, name: Key, seal: bytes, hidden: bytes) -> bytes:
    """Decrypt a block's first bytes. Without the rest, nothing shows that they are authentic."""
    return Cipher(_aes(key, name), modes.GCM(seal[:NONCE_BYTES])).decryptor().update(hidden)


def _aes(key: bytes, name: Key) -> algorithms.AES:
    return algorithms.AES(hmac.digest(key, name, "sha256"))


def _apply(context: CipherContext, runs: Runs) -> None:
    for address, length in runs:
        for start in range(address, address + length, _PIECE_BYTES):
            piece = MEMORY[start : min(start + _PIECE_BYTES, address + length)]
            piece[:] = context.update(piece)
    context.finalize()
