"""Blocks to pack, which are the same with every version of numpy, and scattered memory to pack them in."""

import hashlib

import numpy as np

from kvtier import native

KERNELS = native.MODULE.packing_kernels() if native.MODULE else []


def noise(size_bytes, seed=0):
    return hashlib.shake_128(str(seed).encode()).digest(size_bytes)


def like_kv(size_bytes, seed=0):
    """bfloat16 values with a bell-shaped distribution, which pack about as well as a model's KV."""
    count = -(-size_bytes // 2)
    terms = np.frombuffer(noise(8 * count, seed), np.int16).reshape(4, count)
    values = terms.sum(axis=0).astype(np.float32) / np.float32(1 << 15)
    return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()[:size_bytes]


class Scattered:
    """Bytes in runs of one length, which lie in memory from the last to the first, at odd addresses."""

    def __init__(self, data, run_bytes):
        starts = range(0, len(data) or 1, run_bytes)
        self._memory = np.zeros(len(data) + 3 * len(starts) + 1, np.uint8)
        self._pieces, end = [], len(self._memory)
        for start in starts:
            piece = np.frombuffer(data[start : start + run_bytes], np.uint8)
            end -= len(piece) + 3
            self._pieces.append(self._memory[end : end + len(piece)])
            self._pieces[-1][:] = piece
        self.runs = np.array([(piece.ctypes.data, len(piece)) for piece in self._pieces], np.uint64)

    def read(self):
        return b"".join(self._pieces)
