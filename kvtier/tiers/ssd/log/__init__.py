"""Appending blocks to segments, reading them, following other writers, and reclaiming space."""
