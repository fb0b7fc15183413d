"""Tokens' KV as tensors: checking them against a spec, and gathering them into chunks. Only this needs torch."""
