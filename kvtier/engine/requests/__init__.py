"""Open requests: their states, their slots, and the blocks that they reserve."""
