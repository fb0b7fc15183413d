"""The acceptance test of a deployment: its drive, its gain over recompute, and a soak."""
