"""Making, recognising and opening a store's directory or device."""
