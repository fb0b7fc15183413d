"""Checks a real engine's events against Dynamo's own indexer. docs/routers.md has the commands. CI does not run it."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from vllm.config import KVEventsConfig

from tests.system.vllm.engine import PAGE, core_of
from tests.system.vllm.models import prompt, save_tiny
from tests.system.vllm.offloading import tier_of, with_kvtier

INDEXER = "http://127.0.0.1:8090"
SALT = "dynamo-cache-salt:acme"  # as Dynamo's frontend passes on the salt "acme"
HIT = 200 // PAGE * PAGE


def post(path, **body):
    body = json.dumps({"model_name": "tiny", **body}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(INDEXER + path, body, {"content-type": "application/json"})
    ) as reply:
        return json.load(reply)


def expect(what, tokens, matched, **options):
    """Wait until the indexer says that the engine has so many tokens on its GPU, and so many with flash."""
    for _ in range(100):
        found = post("/query", token_ids=tokens, **options)["instances"].get("1", {"gpu": 0, "disk": 0})
        if (found["gpu"], found["disk"]) == matched:
            return print(f"ok: {what}")
        time.sleep(0.1)
    raise AssertionError(f"{what}: {found}")


def register(events):
    for _ in range(300):
        with suppress(OSError):
            return post(
                "/register",
                instance_id=1,
                endpoint=events.endpoint,
                replay_endpoint=events.replay_endpoint,
                block_size=PAGE,
            )
        time.sleep(0.1)
    raise AssertionError("the indexer did not start")


def check(python, kind, folder):
    model = save_tiny(folder / "model", kind)
    events = KVEventsConfig(
        enable_kv_cache_events=True, endpoint=f"ipc://{folder}/events", replay_endpoint=f"ipc://{folder}/replay"
    )
    with with_kvtier(model, folder, kv_events_config=events) as engine:
        engine.generate(prompt(1), 1)
        engine.generate(prompt(2), 1, salt=SALT)
    with subprocess.Popen([python, "-m", "dynamo.indexer"], env={"DYN_LOG": "warn"}) as indexer:
        try:
            with with_kvtier(model, folder, kv_events_config=events) as engine:
                time.sleep(2)  # flash is announced to nobody, so the indexer has to ask for a replay
                register(events)
                time.sleep(1)
                engine.generate(prompt(3), 1)
                expect(f"{kind}: a new prompt", prompt(3), (HIT, HIT))
                expect(f"{kind}: flash after a restart", prompt(1), (0, HIT))
                expect(f"{kind}: another prompt", prompt(4), (0, 0))
                expect(f"{kind}: a salt", prompt(2), (0, HIT), cache_salt="acme")
                expect(f"{kind}: without the salt", prompt(2), (0, 0))
                engine.call(
                    lambda llm: tier_of(llm).thread.submit(tier_of(llm).store.cache.purge(tenant=SALT)).result()
                )
                expect(f"{kind}: a purge", prompt(2), (0, 0), cache_salt="acme")
                engine.call(lambda llm: llm.reset_prefix_cache())
                engine.generate([1, 2], 1)
                expect(f"{kind}: a reset of the GPU's cache", prompt(3), (0, HIT))
                engine.call(lambda llm: core_of(llm).scheduler.reset_connector_cache())
                expect(f"{kind}: a reset of the connector", prompt(1), (0, 0))
        finally:
            indexer.terminate()


if __name__ == "__main__":
    for kind in sys.argv[2:] or ["full", "window", "state"]:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            check(sys.argv[1], kind, Path(folder))
