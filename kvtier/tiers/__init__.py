"""Where blocks live, behind one protocol."""
