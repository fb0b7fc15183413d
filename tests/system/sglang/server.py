"""A real SGLang server on the CPU, started with the flags that kvtier prints."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from kvtier.integrations.sglang.config import flags
from tests.system.engine_environment import MODEL
from tests.system.engine_process import running, wait_for

PAGE = 16
_KEY = "only for this test"
_ON_THE_CPU = """
    --device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none --dtype float32
    --host 127.0.0.1 --max-total-tokens 1024 --context-length 1000 --max-running-requests 4
    --disable-overlap-schedule --skip-server-warmup --enable-metrics --enable-cache-report
"""
_HICACHE = """
    --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout page_first_direct
    --hicache-storage-prefetch-policy wait_complete
"""


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    from_storage: int

    def agrees_with(self, other, tolerance=0.0):
        gaps = [abs(own - theirs) for own, theirs in zip(self.logprobs, other.logprobs, strict=True)]
        return self.tokens == other.tokens and max(gaps) <= tolerance


def prompt(seed, count=400):
    return random.Random(seed).choices(range(300, 20000), k=count)


def backend_flags(folder, settings=None, **extra):
    """Return what `kvtier sglang-flags` prints for a store in this folder, with more in its extra config."""
    settings = settings or {}
    ssd = {"path": str(folder / "store"), "capacity": "256MiB"} | settings.get("ssd", {})
    (path := folder / "kvtier.json").write_text(json.dumps({"chunk_tokens": PAGE} | settings | {"ssd": ssd}))
    *printed, config = flags(path)
    return [*_HICACHE.split(), *printed, json.dumps(json.loads(config) | {"prefetch_threshold": PAGE} | extra)]


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, method, path, **body):
        headers = {"Authorization": f"Bearer {_KEY}"}
        return requests.request(method, self.url + path, json=body or None, headers=headers, timeout=300)

    def generate(self, tokens, count=8, **options):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        found = self.call(
            "POST", "/generate", input_ids=tokens, return_logprob=True, sampling_params=sampling, **options
        )
        assert found.ok, found.text
        facts = found.json()["meta_info"]
        from_storage = (facts.get("cached_tokens_details") or {}).get("storage", 0)
        return Answer(found.json()["output_ids"], [row[0] for row in facts["output_token_logprobs"]], from_storage)

    def when_idle(self, method, path, **body):
        """SGLang refuses these while it has pages on their way."""
        wait_for(lambda: self.call(method, path, **body).ok)

    def forget(self):
        """Empty SGLang's own tiers."""
        time.sleep(0.5)
        self.when_idle("POST", "/flush_cache")

    def again(self, tokens, **options):
        self.forget()
        return self.generate(tokens, **options)

    def samples(self):
        families = text_string_to_metric_families(self.call("GET", "/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def serving(*arguments, port=30411, model=MODEL, log=None, **variables):
    """Its output goes to this process's, which pytest shows on a failure. It ends by a kill, as ranks often do."""
    command = [sys.executable, "-m", "tests.system.sglang.serve", *_ON_THE_CPU.split(), "--admin-api-key", _KEY]
    command += ["--port", str(port), "--model-path", str(model), *map(str, arguments)]
    process = psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)
    server = Server(port)
    with running(process, lambda: server.call("GET", "/model_info")):
        yield server
