"""Reads and generates request traces. docs/traces.md describes the formats."""
