"""Hybrid models: finding, loading and storing the windows and states that hang off a chain."""
