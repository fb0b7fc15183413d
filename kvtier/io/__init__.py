"""Commands to a drive: io_uring, NVMe passthru, threads and block devices."""
