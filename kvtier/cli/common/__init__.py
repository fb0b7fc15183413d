"""Options and output helpers that several commands use."""
