"""The cache simulator: the cache's own policies, driven by a trace, with no data stored or moved."""
