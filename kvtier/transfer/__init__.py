"""When each move may start. No I/O."""
