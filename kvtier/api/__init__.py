"""The public classes. They check what callers pass, and hand it to the engine."""
