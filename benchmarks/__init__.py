"""kvtier beside other KV cache libraries and the device's own limit: `make bench ARGS=--help`."""

import os
import sys

PURE_VARIABLE, RELEASED_PACKAGE = "BENCH_PURE_PYTHON", "kvtier_released"

# Here, because every process of the benchmark, however it was started, imports this before it imports kvtier.
if os.environ.get(PURE_VARIABLE):
    sys.modules["kvtier._native"] = sys.modules[f"{RELEASED_PACKAGE}._native"] = None
