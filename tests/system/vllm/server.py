"""A real `vllm serve` on the CPU."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.valkey import free_port
from tests.system.engine_environment import MODEL
from tests.system.engine_process import running

_ON_THE_CPU = """
    --host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 512 --block-size 16 --max-num-seqs 4
    --max-num-batched-tokens 256 --kv-cache-memory-bytes 67108864 --enable-prompt-tokens-details
"""


class Server:
    def __init__(self, process, port):
        self.process, self.url = process, f"http://127.0.0.1:{port}"

    def post(self, path, **body):
        reply = requests.post(self.url + path, json=body, timeout=300)
        assert reply.ok, reply.text
        return reply.json()

    def complete(self, prompt, count=6, **options):
        """Return the text of a greedy answer, and how many of the prompt's tokens were cached."""
        reply = self.post("/v1/completions", prompt=prompt, max_tokens=count, temperature=0, **options)
        return reply["choices"][0]["text"], (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=60).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(own.value for own in samples if own.name == name and labels.items() <= own.labels.items())


@contextmanager
def serving(*flags, model=MODEL, **variables):
    """Its output goes to this process's, which pytest shows on a failure. Whatever is left at the end is killed."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *_ON_THE_CPU.split()]
    command += ["--port", str(port := free_port()), *map(str, flags)]
    server = Server(process := psutil.Popen(command, env=os.environ | variables, stderr=subprocess.STDOUT), port)
    with running(process, lambda: requests.get(f"{server.url}/health", timeout=60)):
        yield server
