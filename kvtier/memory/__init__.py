"""Host and GPU memory: arenas, buffers, staging, and the copies between them."""
