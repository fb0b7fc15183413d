"""Whatever changes the KV and not vLLM's hashes changes kvtier's keys."""

import json
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
from click.testing import CliRunner
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest

from kvtier import KVTierError
from kvtier.cli import main
from kvtier.integrations.vllm import connector
from kvtier.integrations.vllm.config import transfer_config
from kvtier.integrations.vllm.identity import ModelIdentity
from kvtier.tiers.ssd.admin.survey import survey
from tests.system.vllm.engine import EngineFailed, running
from tests.system.vllm.models import prompt, save_adapter, save_tiny
from tests.system.vllm.offloading import forget, settings_file, with_kvtier

pytestmark = pytest.mark.vllm

HIT = 192
TOKENS = prompt(1)


def load_weights(model, path):
    model.load_weights(safetensors.torch.load_file(f"{path}/model.safetensors").items())


def test_new_weights_never_meet_the_old_ones_kv(tmp_path):
    """First at the same path, and then in a running engine that is told of no reset beyond its GPU's."""
    model, other = tmp_path / "model", save_tiny(tmp_path / "other", "full", seed=0)
    with with_kvtier(save_tiny(model, "full", seed=0), tmp_path) as engine:
        old = engine.generate(TOKENS)
        assert engine.call(lambda llm: llm.reset_prefix_cache(reset_connector=True))
        assert engine.generate(TOKENS) == (old.tokens, 0)
    with with_kvtier(save_tiny(model, "full", seed=1), tmp_path) as engine:
        new = engine.generate(TOKENS)
        assert new.cached == 0 and new.tokens != old.tokens
        engine.call(lambda llm: llm.apply_model(lambda own: load_weights(own, other)) and llm.reset_prefix_cache())
        assert engine.generate(TOKENS) == (old.tokens, 0)
        engine.generate(prompt(2))
    with with_kvtier(str(model), tmp_path) as engine:
        assert engine.generate(TOKENS) == (new.tokens, HIT)
        assert engine.generate(prompt(2)).cached == 0


def test_an_adapter_counts_by_its_contents(tmp_path):
    model, options = save_tiny(tmp_path / "model", "full"), {"enable_lora": True, "max_lora_rank": 8}
    adapter = {"lora_request": LoRARequest("adapter", 1, save_adapter(tmp_path / "adapter", seed=0))}
    with with_kvtier(model, tmp_path, **options) as engine:
        plain, old = engine.generate(TOKENS), engine.generate(TOKENS, **adapter)
        assert old.cached == 0 and old.tokens != plain.tokens
    with with_kvtier(model, tmp_path, **options) as engine:
        assert engine.generate(TOKENS, **adapter) == (old.tokens, HIT)
        save_adapter(tmp_path / "adapter", seed=1)
        engine.generate(prompt(2), **adapter)  # the worker still has the old contents
    with with_kvtier(model, tmp_path, **options) as engine:
        new = engine.generate(TOKENS, **adapter)
        assert new.cached == 0 and new.tokens != old.tokens
        assert engine.generate(prompt(2), **adapter).cached == 0
        forget(engine)
        assert engine.generate(TOKENS, **adapter) == (new.tokens, HIT)
        save_adapter(tmp_path / "adapter", seed=0)
        again = LoRARequest("adapter", 1, adapter["lora_request"].lora_path, load_inplace=True)
        engine.call(lambda llm: llm.llm_engine.add_lora(again) and llm.reset_prefix_cache())
        assert engine.generate(TOKENS, **adapter) == (old.tokens, 0)
        save_adapter(tmp_path / "adapter", seed=1)
        assert engine.call(lambda llm: llm.reset_prefix_cache())
        assert engine.generate(TOKENS, lora_request=again) == (new.tokens, 0)


def test_an_adapter_that_is_swapped_under_a_request_stores_nothing_and_a_clean_swap_is_shared(tmp_path):
    model, options = save_tiny(tmp_path / "model", "full"), {"enable_lora": True, "max_lora_rank": 8}
    old, new, idle, clean = (
        LoRARequest(f"adapter {seed // 2}", 1 + seed // 2, save_adapter(tmp_path / str(seed), seed))
        for seed in range(4)
    )

    def swap(llm, lora):
        llm.llm_engine.add_lora(LoRARequest(lora.name, lora.lora_int_id, lora.lora_path, load_inplace=True))

    def swap_under_a_request(llm):
        llm.llm_engine.add_lora(old)
        llm.llm_engine.add_request("queued", {"prompt_token_ids": TOKENS}, SamplingParams(), lora_request=old)
        swap(llm, new)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()

    with with_kvtier(model, tmp_path, **options) as engine:
        engine.call(swap_under_a_request)
        engine.generate(TOKENS, lora_request=idle)
        engine.call(lambda llm: swap(llm, clean))
        cold = engine.generate(TOKENS, lora_request=clean)
    with with_kvtier(model, tmp_path, **options) as engine:
        assert engine.generate(TOKENS, lora_request=old).cached == 0
        assert engine.generate(TOKENS, lora_request=clean) == (cold.tokens, HIT)
        engine.generate(TOKENS)
        forget(engine)
        (held,) = survey(tmp_path / "store")["namespaces"]
        assert (held["model"], held["rank"], held["spec"]["tp_size"]) == (str(model), "0/1", 1)
        assert clean.name in [adapter["name"] for adapter in held["adapters"]]
        assert (
            not CliRunner().invoke(main, ["store", "purge", str(tmp_path / "store"), "--adapter", clean.name]).exit_code
        )
        assert [engine.generate(TOKENS, lora_request=lora).cached for lora in (clean, None)] == [0, HIT]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    found = {name: save_tiny(folder / name, "full", seed) for name, seed in (("first", 0), ("copy", 0), ("other", 1))}
    time.sleep(0.05)  # a file's time is coarser than the clock
    return found


def identity(model, weights=None, layout="LBHNC", **options):
    config = EngineArgs(
        model=model, skip_tokenizer_init=True, **{"max_model_len": 512} | options
    ).create_engine_config()
    parallel = SimpleNamespace(world_size=1, tp_size=1, pp_size=1, pcp_size=1, dcp_size=1)
    rows = dict.fromkeys(["groups", "cache", "worker_kv_bytes_per_block", "replicated_layout", "canonical_layout"])
    offloading = SimpleNamespace(parallel=parallel, kv_cache_layout=layout, **rows)
    return ModelIdentity(config, SimpleNamespace(kv_cache_groups=[]), offloading, "cpu", weights)


def test_what_changes_the_kv_changes_the_namespace_and_nothing_else_does(models, monkeypatch):
    first, rope = models["first"], {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}

    def draft(name):
        return {"speculative_config": {"method": "draft_model", "model": models[name], "num_speculative_tokens": 2}}

    same = [identity(models["copy"]), identity(first, served_model_name="other", seed=5, max_num_seqs=3)]
    assert {own.namespace for own in same} == {(base := identity(first)).namespace} and base.is_known
    assert identity(first, **draft("copy")).namespace == identity(first, **draft("first")).namespace
    changes = [{"hf_overrides": rope}, {"dtype": "float16"}, {"layout": "BLHNC"}, {"weights": "v1"}]
    changes += [{"kv_cache_dtype": "fp8_e5m2"}, draft("copy"), draft("other"), {"max_model_len": 256}]
    others = [identity(models["other"]), *(identity(first, **change) for change in changes)]
    monkeypatch.setenv("K_SCALE_CONSTANT", "3")
    others.append(identity(first))
    assert len({own.namespace for own in [base, *others]}) == len(others) + 1


def test_weights_that_cannot_be_identified_are_not_shared_unless_they_are_named(models):
    assert not identity(models["first"], load_format="dummy").is_known
    assert identity(models["first"], "v1", load_format="dummy").is_known


@pytest.mark.parametrize(
    ("hosts", "executor", "cause"), [(2, "mp", "spans 2 hosts"), (1, "ray", "'ray'"), (1, "external_launcher", "'ext")]
)
def test_an_engine_that_may_span_hosts_is_refused(hosts, executor, cause):
    parallel = SimpleNamespace(nnodes_within_dp=hosts, world_size=2, distributed_executor_backend=executor)
    with pytest.raises(KVTierError, match=cause):
        connector.OffloadingConnector(SimpleNamespace(parallel_config=parallel), None, None)


def test_the_tier_is_refused_under_vllms_own_connector(models, tmp_path):
    config = json.loads(json.dumps(transfer_config(settings_file(tmp_path)))) | {"kv_connector_module_path": None}
    with (
        pytest.raises(EngineFailed, match="needs kvtier's connector"),
        running(models["first"], kv_transfer_config=config),
    ):
        pass
