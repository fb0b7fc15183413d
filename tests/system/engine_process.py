"""The process of an engine's server, from its start until it is killed."""

import time
from contextlib import contextmanager, suppress

import psutil
import requests


def wait_for(condition, patience_s=60):
    deadline_s = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline_s, "it never came true"
        time.sleep(0.2)


@contextmanager
def running(process, ask):
    """Wait until `ask` gets a good reply from the server. Whatever is left of it at the end is killed."""

    def is_up():
        assert process.poll() is None, "the server did not start"
        with suppress(requests.RequestException):
            return ask().ok
        return False

    try:
        wait_for(is_up, 400)
        yield
    finally:
        kill_with_children(process)


def kill_with_children(process):
    with suppress(psutil.NoSuchProcess):
        family = [*process.children(recursive=True), process]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=5)
