"""Runs the calls of an open cache on its tiers. It decides nothing about tiers itself: `kvtier.policy` does."""
