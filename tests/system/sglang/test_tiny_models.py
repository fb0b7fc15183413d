"""The real server on tiny models with random weights. Dummy weights would give one answer whatever the KV."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import kvtier
from tests.system.engine_process import wait_for
from tests.system.sglang import cpu  # noqa: F401
from tests.system.sglang.server import backend_flags, prompt, serving

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

HIT = 384
_PORT = 30711  # test_server.py runs beside this file
_COMMON = {
    "vocab_size": 20000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
_MODELS = {
    "mha": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "mla": {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "num_key_value_heads": 4,
        "kv_lora_rank": 64,
        "q_lora_rank": None,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 2,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "moe_layer_freq": 1,
        "n_group": 1,
        "topk_group": 1,
        # Without yarn, SGLang has no rotary embedding for it on a CPU.
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
    },
    "window": {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "tie_word_embeddings": True,
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "hidden_activation": "gelu_pytorch_tanh",
    },
}
_TWO_RANKS = ("--tp-size", 2)


def save_model(folder, kind, seed=0):
    (folder := folder / "model").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_COMMON | _MODELS[kind]))
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(folder)
    weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    return folder


def tiny(folder, kind, *arguments, **variables):
    model = save_model(folder, kind)
    variables["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
    return serving("--skip-tokenizer-init", *arguments, port=_PORT, model=model, **variables)


def round_trip(server, tokens):
    first = server.generate(tokens)
    answer = server.again(tokens)
    assert (first.from_storage, answer.from_storage) == (0, HIT) and answer.agrees_with(first, 1e-4)
    assert not server.again(tokens[1:] + tokens[:1]).agrees_with(first, 1e-2)  # the answer does depend on the KV
    return first


def by_rank(server, name):
    return [server.metric(name, tier="ssd", tp_rank=rank) for rank in "01"]


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("ranks")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        faulty = {"module_path": "tests.system.sglang.faulty", "class_name": "FaultyStorage", "orders": str(folder)}
        with tiny(folder, "mha", *_TWO_RANKS, *backend_flags(folder, {"transfer": {"timeout": 2}}, **faulty)) as server:
            yield server

    def test_each_rank_writes_and_reads_its_own_heads(self, server):
        round_trip(server, prompt(0))
        wait_for(lambda: by_rank(server, "kvtier_hit_blocks_total") == [24, 24])
        assert min(by_rank(server, "kvtier_written_blocks_total")) >= 25

    @pytest.mark.parametrize("fault", ["errno read", "errno write", "hung write", "hung read"])
    def test_ranks_with_different_delays_and_failures_never_hang(self, server, folder, fault):
        tokens, orders = prompt(fault), folder / "1"
        if "write" in fault:
            orders.write_text(fault)
        first = server.generate(tokens)
        server.forget()
        orders.write_text(fault)
        answer = server.generate(tokens)
        server.forget()
        orders.unlink()
        assert answer.from_storage == 0 and answer.agrees_with(first, 1e-4)

    def test_a_clear_that_fails_is_reported(self, server, folder):
        server.forget()
        (orders := folder / "0").write_text("errno write")
        assert server.call("POST", "/hicache/storage-backend/clear").status_code == 400
        orders.unlink()
        server.when_idle("POST", "/hicache/storage-backend/clear")


def test_with_mla_one_rank_writes_and_all_read(tmp_path):
    with tiny(tmp_path, "mla", *_TWO_RANKS, *backend_flags(tmp_path), TEST_MLA="1") as server:
        round_trip(server, prompt(0))
        wait_for(lambda: by_rank(server, "kvtier_hit_blocks_total") == [24, 24])
        writes = by_rank(server, "kvtier_written_blocks_total")
        assert writes[0] >= 25 and writes[1] == 0


def test_two_ranks_on_one_pool_and_two_drives_hit_from_both_after_a_kill(tmp_path, tmpfs):
    def hits(tier):
        return [server.metric("kvtier_hit_blocks_total", tier=tier, tp_rank=rank) for rank in "01"]

    drives = [str(tmp_path / name) for name in ("nvme0", "nvme1")]
    settings = {"host": {"path": str(tmpfs), "capacity": "1MiB"}, "ssd": {"path": drives}}  # RAM for two prompts
    arguments, prompts = (*_TWO_RANKS, *backend_flags(tmp_path, settings)), [prompt(seed) for seed in range(4)]
    with tiny(tmp_path, "mha", *arguments) as server:
        first = [server.again(tokens) for tokens in prompts]
        wait_for(lambda: min(by_rank(server, "kvtier_written_blocks_total")) >= 25 * len(prompts))
        assert all(server.metric("kvtier_flash_written_bytes_total", drive=drive) > 200_000 for drive in drives)
    with tiny(tmp_path, "mha", *arguments) as server:
        latest = server.generate(prompts[-1])
        assert latest.from_storage == HIT and latest.agrees_with(first[-1], 1e-4)
        wait_for(lambda: (hits("host"), hits("ssd")) == ([24, 24], [0, 0]))
        oldest = server.again(prompts[0])
        assert oldest.from_storage == HIT and oldest.agrees_with(first[0], 1e-4)
        wait_for(lambda: min(hits("ssd")) > 0)


def test_a_sliding_windows_pool_is_restored_with_the_kv(tmp_path):
    with tiny(tmp_path, "window", *backend_flags(tmp_path)) as server:
        tokens = prompt(0)
        first = server.generate([*tokens, 7])
        answer = server.again([*tokens, 7])
        assert answer.from_storage == 400 and answer.agrees_with(first, 1e-4)
        wait_for(lambda: server.metric("kvtier_hit_blocks_total", tier="ssd") == 25)
        assert server.metric("kvtier_written_blocks_total", tier="ssd") >= 25 + 4


class TestBufferOnly:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("buffer")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder):
        settings = {"host": {"capacity": "64MiB"}, "long_context": {"threshold_tokens": 300}}
        with tiny(folder, "mha", *backend_flags(folder, settings), TEST_MANY_PROMPTS="1") as server:
            yield server

    def test_kvtier_runs_the_ram_tier_and_a_long_prefix_takes_a_slot(self, server):
        assert server.call("GET", "/server_info").json()["hicache_host_memory_mode"] == "buffer_only"
        round_trip(server, prompt(0))
        wait_for(lambda: server.metric("kvtier_hit_blocks_total", tier="host") == 24)
        assert server.metric("kvtier_slots_granted_total", length="long") == 1

    def test_a_tenant_is_purged_however_many_prompts_came_between(self, server, folder):
        server.generate(tokens := prompt("private"), cache_salt="acme")
        assert server.again(tokens, cache_salt="acme").from_storage == HIT
        server.forget()
        with kvtier.BlockingBlockCache("outside", kvtier.Settings(ssd={"path": folder / "store"})) as cache:
            cache.purge(tenant="acme")
        assert server.generate(tokens, cache_salt="acme").from_storage == 0

    def test_new_weights_under_the_same_path_do_not_hit(self, server, folder):
        old = server.again(prompt(0))
        server.forget()
        server.when_idle("POST", "/update_weights_from_disk", model_path=str(save_model(folder, "mha", seed=1)))
        assert old.from_storage == HIT and not round_trip(server, prompt(0)).agrees_with(old, 1e-2)
