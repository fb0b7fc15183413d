"""The trace that a cache keeps of its own traffic. docs/traces.md says what it holds."""
