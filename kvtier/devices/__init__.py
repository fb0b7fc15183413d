"""How bytes move: memory, worker threads, the ring, files and GPU streams."""
