"""What a purge names, and which blocks that covers. No I/O."""
