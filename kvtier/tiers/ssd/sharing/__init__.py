"""What the processes on one store share besides its blocks: locks, purge rules and the write budget."""
