"""The SSD tier: a log of segments, shared by any number of processes. docs/format.md has the layout."""
