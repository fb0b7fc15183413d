"""The fleet's purge log, and erasing what it covers from the server."""
