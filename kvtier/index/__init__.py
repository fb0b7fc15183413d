"""What one tier holds: the key table, the prefix tree, pins, reservations and quotas. No I/O."""
