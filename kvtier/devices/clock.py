"""The clocks that the engine hands to its decisions. An event loop's own may count only milliseconds."""

import time

now_s = time.monotonic
wall_ns = time.time_ns
