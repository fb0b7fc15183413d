"""The pool of RAM that a seed's processes may share."""

import asyncio
import shutil
from collections import defaultdict

from kvtier.tiers.host_pool.file import PoolFile
from tests.trust.simulation.machine import PROCESS


class HostPool:
    """A real pool. A simulated kill has to close its files, as the kernel would."""

    def __init__(self, monkeypatch, path):
        self._path, self._files = path, defaultdict(list)
        open_file = PoolFile.__init__

        def opened(file, *arguments):
            open_file(file, *arguments)
            self._files[PROCESS.get()].append(file)

        monkeypatch.setattr(PoolFile, "__init__", opened)

    def note_kill(self, process):
        """Its rings keep its seat for as long as a drive has commands of its."""

        def close_seat(file):
            if any(drive.is_busy for drive in process.drives):
                asyncio.get_running_loop().call_later(0.01, close_seat, file)
            else:
                file.seat_file.close()

        for file in self._files[process]:
            file.lock_file.close()
            close_seat(file)

    def cut_power(self):
        shutil.rmtree(self._path, ignore_errors=True)

    def close(self):
        for files in self._files.values():
            for file in files:
                file.close()
