"""Erasing the bytes of purged and expired blocks."""
