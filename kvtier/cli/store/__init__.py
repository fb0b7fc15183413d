"""`kvtier store`."""
