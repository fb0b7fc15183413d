"""Real engines whose block pool and RAM tier evict by kvtier's policies give the tokens of an empty cache."""

from types import SimpleNamespace

import pytest

from kvtier import KVTierError
from kvtier.integrations import vllm as integration
from kvtier.integrations.vllm import version
from tests.system.vllm.cache_managers import RAM_POLICIES, scheduler_option
from tests.system.vllm.engine import core_of, running
from tests.system.vllm.models import prompt, save_tiny

pytestmark = pytest.mark.vllm


def offloading(policy):
    extra = {
        "cpu_bytes_to_use": 400_000,
        "eviction_policy": RAM_POLICIES[policy],
        "cache_policy_module_path": "kvtier.integrations.vllm",
    }
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def scheduler_of(llm):
    return core_of(llm).scheduler


def count_preemptions(llm):
    scheduler, preempt = scheduler_of(llm), scheduler_of(llm)._preempt_request
    llm.preemptions = []
    scheduler._preempt_request = lambda *args, **kwargs: (llm.preemptions.append(1), preempt(*args, **kwargs))[1]


@pytest.mark.parametrize(
    ("kind", "policy", "options", "scheduler"),
    [
        ("full", "learned", {"kv_transfer_config": offloading("learned")}, "AsyncScheduler"),
        ("window", "arc", {"async_scheduling": False}, "Scheduler"),
        ("state", "arc", {}, "AsyncScheduler"),
    ],
    ids=["full, with offloading", "window", "state"],
)
def test_tokens_stay_the_same_under_eviction_preemption_and_a_reset(kind, policy, options, scheduler, tmp_path):
    pages = 25 if kind == "full" else 32
    options = options | scheduler_option(policy) | {"num_gpu_blocks_override": pages, "max_model_len": 160}
    hot, others = prompt(0, 70), [prompt(seed, 94) for seed in range(1, 5)]
    with running(save_tiny(tmp_path, kind), enable_prefix_caching=True, **options) as engine:
        assert engine.call(lambda llm: type(scheduler_of(llm)).__name__) == scheduler
        engine.call(count_preemptions)
        cold = engine.generate(hot, 4)
        assert (cold.cached, engine.generate(hot, 4)) == (0, (cold.tokens, 64))
        alone = [engine.generate(tokens, 4).tokens for tokens in others]
        after_scan = engine.generate(hot, 4)
        assert after_scan.tokens == cold.tokens
        assert after_scan.cached == 64 or policy == "learned"  # which starts out as LRU
        assert [answer.tokens for answer in engine.generate_all(others, 4)] == alone
        if kind == "full":
            assert engine.call(lambda llm: llm.preemptions)
            assert engine.call(lambda llm: len(scheduler_of(llm).connector.connector_scheduler.manager._policy._order))
        assert engine.call(lambda llm: llm.reset_prefix_cache(reset_connector=kind == "full"))
        assert engine.generate(hot, 4) == cold
        assert not engine.call(lambda llm: scheduler_of(llm).kvtier_eviction.requests)


def test_a_model_that_needs_another_scheduler_is_refused():
    with pytest.raises(KVTierError, match="diffusion model needs vLLM's own scheduler"):
        integration.ArcScheduler(vllm_config=SimpleNamespace(diffusion_config=object()))


@pytest.mark.parametrize("name", ["LearnedScheduler", "LearnedCachePolicy"])
def test_an_unknown_vllm_is_refused_by_its_version(name, monkeypatch):
    monkeypatch.setattr(version, "installed_version", lambda: "0.99.1")
    with pytest.raises(KVTierError, match=r"this vLLM is 0\.99\.1"):
        getattr(integration, name)
