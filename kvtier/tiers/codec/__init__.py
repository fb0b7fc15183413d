"""The one codec of all tiers behind I/O: a block is packed, then encrypted, and its checksum covers what that leaves.

`passes` makes the one pass over a batch in each direction, and `batches` runs those for a tier.
"""
