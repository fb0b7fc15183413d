"""Talking to a Valkey server or cluster. Nothing here knows about blocks."""
