"""How much room a packed block takes.

A block's *saving* is how many 128ths of its pages the packing has saved, and 0 if it is stored raw. So six bits beside
its own size tell its stored size.
"""

PAGE_BYTES = 4096
MAX_SAVING = 63

_PARTS = 128


def stored_bytes(size_bytes: int, saving: int) -> int:
    """A packed block is whole pages."""
    if not saving:
        return size_bytes
    pages = -(-size_bytes // PAGE_BYTES)
    return (pages - pages * saving // _PARTS) * PAGE_BYTES


def saving_for(size_bytes: int, packed_bytes: int) -> int:
    """Return the lowest saving that gives the fewest pages which hold so many bytes, or 0 if it would save no page."""
    pages = -(-size_bytes // PAGE_BYTES)
    spare_pages = max(pages + -packed_bytes // PAGE_BYTES, 0)
    most = min(((spare_pages + 1) * _PARTS - 1) // pages, MAX_SAVING)
    return -(-(pages * most // _PARTS) * _PARTS // pages)
