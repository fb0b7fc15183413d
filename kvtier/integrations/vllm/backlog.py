"""A limit on the rows of vLLM's RAM tier that wait to be written."""

from vllm.v1.kv_offload.tiering.backpressure import BackpressureDetector, DropStorePolicy


class Backlog(BackpressureDetector):  # type: ignore[misc]
    """Makes vLLM drop and count stores while half of its RAM tier is pinned by earlier ones.

    Otherwise a slow or hung drive would leave that tier no room for new rows. vLLM's own detector goes by the latency
    of stores that have ended, so it does not notice a hang. All calls hold the lock of vLLM's manager.
    """

    def __init__(self, tier_rows: int) -> None:
        super().__init__(DropStorePolicy())
        self._limit = tier_rows / 2
        self._rows_by_job: dict[int, int] = {}
        self._rows = 0

    def add(self, job_id: int, rows: int) -> None:
        self._rows_by_job[job_id] = rows
        self._rows += rows

    def remove(self, job_id: int) -> None:
        self._rows -= self._rows_by_job.pop(job_id, 0)

    def is_under_pressure(self) -> bool:
        return self._rows >= self._limit

    def on_store_completed(self, elapsed_s: float, num_bytes: int) -> None:
        """`remove` has seen to it."""

    def reset(self) -> None:
        """vLLM collects all jobs before a reset, so there is nothing left to forget."""
