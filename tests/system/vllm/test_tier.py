"""kvtier under real engines with tiny models."""

import pytest

from tests.system.vllm.models import prompt, save_tiny
from tests.system.vllm.offloading import forget, stats, with_kvtier

pytestmark = pytest.mark.vllm

HIT = 192


@pytest.mark.parametrize("kind", ["full", "window", "state"])
def test_a_restarted_engine_hits_and_generates_the_same_tokens(kind, tmp_path):
    model = save_tiny(tmp_path / "model", kind)
    with with_kvtier(model, tmp_path) as engine:
        cold = engine.generate(prompt(1))
        forget(engine)
        assert engine.generate(prompt(1)) == (cold.tokens, HIT)
    with with_kvtier(model, tmp_path) as engine:
        assert (cold.cached, engine.generate(prompt(1))) == (0, (cold.tokens, HIT))
        counted = stats(engine)
        assert counted["get"]["zero_copy_fallbacks"] == 0
