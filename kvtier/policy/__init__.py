"""Decisions: what each tier holds, what flash admits and which segment to reclaim. No I/O."""
