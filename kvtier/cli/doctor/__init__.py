"""`kvtier doctor`."""
