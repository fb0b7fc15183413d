"""Decisions: which tier gets which block, what flash admits, and what a request may keep. No I/O."""
