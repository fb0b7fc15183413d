"""The serving loop on the real model, against the same conversations with no cache and no pool."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from examples.clients import ANSWER_TOKENS, clients
from examples.paged_model import MODEL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LOOP = Path(__file__).parents[2] / "examples/serve.py"


def expected_answers():
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(MODEL), {}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for client in (client for client in clients(tokenizer) if client.patience is None):
        while prompt := client.ask(tokenizer):
            greedy = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "eos_token_id": None}
            given = torch.tensor([prompt])
            client.tokens = model.generate(given, attention_mask=torch.ones_like(given), **greedy)[0].tolist()
            answers.setdefault(client.name, []).append(tokenizer.decode(client.tokens[len(prompt) :]))
    return answers


def serve(folder, **variables):
    done = subprocess.run(
        [sys.executable, LOOP], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Lima hung up" in done.stdout and "is preempted" in done.stdout
    run = SimpleNamespace(answers={}, reused=[], computed=int(re.search(r"Computed (\d+)", done.stdout)[1]))
    for city, reused, answer in re.findall(r"^(\w+) reused (\d+) tokens: (.*)$", done.stdout, re.MULTILINE):
        run.answers.setdefault(city, []).append(ast.literal_eval(answer))
        run.reused.append(int(reused))
    return run


def test_the_loop_gives_the_models_own_answers_with_the_cache_off_cold_and_after_a_restart(tmp_path):
    off = serve(tmp_path, KVTIER_ENABLED="false")
    assert not list(tmp_path.iterdir()) and not any(off.reused)
    cold, restarted = serve(tmp_path), serve(tmp_path)
    assert off.answers == cold.answers == restarted.answers == expected_answers()
    assert all(city in turns[1] for city, turns in off.answers.items()), "the second answer needs the reused prefix"
    assert cold.reused.count(0) <= 1, "only one request computes the system prompt"
    assert min(restarted.reused) >= 96
    assert restarted.computed < cold.computed < off.computed / 2


def test_the_loop_marks_its_few_lines_for_kvtier():
    lines = LOOP.read_text().partition('"""\n\n')[2].splitlines()
    marked = [line for line in lines if line.endswith("# kvtier")]
    assert marked == [line for line in lines if re.search(r"kvtier\b.|import kvtier|\.kv\.|pool\.|cache|hit", line)]
    assert len(marked) <= 12
