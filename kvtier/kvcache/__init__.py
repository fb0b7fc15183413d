"""Tokens and tensors. Torch is imported when the first `KVCache` is made."""
