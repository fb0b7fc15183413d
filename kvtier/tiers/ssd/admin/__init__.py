"""Inspecting, verifying and resizing a store, for `kvtier store`."""
