"""The bytes of a store. No I/O. docs/format.md is the reference."""
