"""The real server of the older SGLang. It has a file and a port of its own, so that it runs beside the others."""

import os

import pytest
from huggingface_hub import snapshot_download

from tests.system.engine_environment import MODEL
from tests.system.sglang.environment import HOME, OLDER
from tests.system.sglang.server import backend_flags, serving
from tests.system.sglang.test_server import DOCUMENT, open_store

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]


def test_the_older_sglang_works_too_on_a_pinned_revision(tmp_path):
    path = f"{HOME / OLDER}:{os.environ['PYTHONPATH']}"
    variables = {"PYTHONPATH": path, "TORCH_EXTENSIONS_DIR": str(HOME / f"{OLDER}-built"), "TEST_MANY_PROMPTS": "1"}
    commit = snapshot_download(MODEL, allow_patterns="config.json").rpartition("/")[2]
    with serving(*backend_flags(tmp_path), "--revision", commit, port=30611, **variables) as server:
        assert server.call("GET", "/server_info").json()["version"] == OLDER
        first = server.generate(DOCUMENT[:200], 20, cache_salt="acme")
        answer = server.again(DOCUMENT[:200], count=20, cache_salt="acme")
        assert answer.from_storage == 192 and answer.agrees_with(first, 1e-4)
        server.forget()
        with open_store(tmp_path) as cache:
            cache.purge(tenant="acme")
        assert server.generate(DOCUMENT[:200], cache_salt="acme").from_storage == 0
