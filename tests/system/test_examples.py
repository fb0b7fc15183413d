"""The serving loops on the real model, against the same conversations with no cache and no pool."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples.paged_model import ANSWER_TOKENS, QUESTIONS, PagedModel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def expected():
    paged, answers = PagedModel(), {}
    for conversation in paged.conversations():
        for question in QUESTIONS:
            paged.ask(conversation, question)
            prompt = torch.tensor([conversation.tokens], device=paged.device)
            greedy = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False, "eos_token_id": None}
            output = paged.model.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy)
            conversation.tokens = output[0].tolist()
            answer = paged.tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)
            answers.setdefault(conversation.name, []).append(answer)
    return answers


@pytest.mark.parametrize("name", ["serve_async.py", "serve_blocking.py"])
def test_a_loop_serves_more_conversations_than_hbm_holds_with_the_right_answers(expected, name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 150
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answers, reused = {}, []
    for city, by_tier, answer in re.findall(r"^(\w+): \d+ tokens, reused (\{.*?\}): (.*)$", done.stdout, re.MULTILINE):
        answers.setdefault(city, []).append(ast.literal_eval(answer))
        if len(answers[city]) > 1:
            reused.append(ast.literal_eval(by_tier))
    assert answers == expected
    assert all(city in turns[1] for city, turns in answers.items()), "the second answer needs the reused prefix"
    assert all(sum(by_tier.values()) >= 96 for by_tier in reused)
    assert {"host", "ssd"} <= {name for by_tier in reused for name in by_tier}
