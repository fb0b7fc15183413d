"""The CPU stand-in computes what transformers does, so the other tests' tokens mean something."""

import pytest
import torch
import transformers

from tests.system.vllm.engine import running
from tests.system.vllm.models import prompt, save_tiny

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("kind", ["window", "state"])
def test_vllm_on_the_cpu_generates_the_tokens_of_transformers(kind, tmp_path):
    with running(save_tiny(tmp_path, kind)) as engine:
        answer = engine.generate(tokens := prompt(0))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    wanted = model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert answer.tokens == wanted[0, len(tokens) :].tolist()
