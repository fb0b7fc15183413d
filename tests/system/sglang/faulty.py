"""The backend, on a drive that hangs or fails as a file for each rank says: "hung read", "errno write"."""

import errno
from pathlib import Path

import pytest

from kvtier.integrations.sglang import KVTierStorage
from tests.support.drives import Faults


class _Steered(Faults):
    def __init__(self, orders):
        self._orders = orders
        super().__init__(pytest.MonkeyPatch())

    def _kinds(self, fault):
        words = self._orders.read_text().split() if self._orders.exists() else []
        return words[1:] if words[:1] == [fault] else []

    hung = property(lambda self: set(self._kinds("hung")), lambda self, value: None)
    errno = property(lambda self: dict.fromkeys(self._kinds("errno"), errno.EIO), lambda self, value: None)


class FaultyStorage(KVTierStorage):
    def __init__(self, config, options):
        _Steered(Path(config.extra_config["orders"], str(config.tp_rank)))
        super().__init__(config, options)
