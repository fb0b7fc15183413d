"""The directory that a command's --out names."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvtier.errors import explained


@contextmanager
def output_directory(out: Path) -> Iterator[None]:
    """Create `out` and check that it can be written, before the long work whose results go there.

    If this call created the directory and it is still empty at the end, it is removed again.
    """
    created = not os.path.lexists(out)
    with explained(f"Cannot write to --out {out}"):
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    try:
        yield
    finally:
        if created:
            with suppress(OSError):
                out.rmdir()
