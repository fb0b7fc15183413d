"""A real model in `vllm serve`, started with the flags that kvtier prints."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.valkey import wait_for
from tests.system.engine_environment import MODEL
from tests.system.vllm.offloading import settings_file
from tests.system.vllm.server import serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

NAMES = ["Ann", "Bob", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ida", "Jo"] * 2
PROMPT = " ".join(f"Locker {number} belongs to {name}." for number, name in enumerate(NAMES)) + " Locker 2 belongs to"


def without_a_cache():
    """Return the greedy answer of transformers, and the prompt's length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]), ids.shape[1]


def test_a_server_that_was_stopped_by_sigterm_hits_after_its_restart(tmp_path):
    settings = settings_file(tmp_path, host={"capacity": "48MiB"})
    flags = shlex.split(subprocess.check_output([sys.executable, "-m", "kvtier", "vllm-flags", settings], text=True))
    flags += ["--served-model-name", "smol"]
    answer, tokens = without_a_cache()
    with serving(*flags) as server:
        assert server.complete(PROMPT, cache_salt="acme") == (answer, 0)
        written = {"tier": "ssd", "engine": "0", "model_name": "smol"}
        wait_for(lambda: server.metric("kvtier_written_blocks_total", **written) >= tokens // 16, 30)
        assert server.metric("kvtier_hit_blocks_total") == 0
        shared_memory = [Path(own.path) for child in server.process.children() for own in child.memory_maps()]
        shared_memory = [path for path in shared_memory if path.is_relative_to("/dev/shm") and path.exists()]
        server.process.terminate()
        server.process.wait(60)
    assert shared_memory and not any(path.exists() for path in shared_memory)
    hit = (tokens - 1) // 16 * 16
    with serving(*flags, "--api-server-count", 2) as server:  # whose metrics go another way
        assert server.complete(PROMPT, cache_salt="acme") == (answer, hit)
        wait_for(lambda: server.metric("kvtier_hit_blocks_total", **written) == hit // 16, 30)
        assert server.metric("kvtier_latency_seconds_count", source="ssd") == 1
        assert server.metric("kvtier_drive_in_service") == 1
        assert server.metric("vllm:prompt_tokens_cached_by_source_total", source="disk") == hit  # the gate reads this

        # Under a connector of another name, vLLM would take these ids in place of the messages and their template.
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        own_ids = server.post("/v1/chat/completions", **chat, kv_transfer_params={"prompt_token_ids": [5, 6, 7]})
        assert own_ids["usage"]["prompt_tokens"] > 3
