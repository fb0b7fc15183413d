"""kvtier's eviction policies in vLLM's own caches. They need no store and no settings."""
