"""What flash holds goes out in a real engine's stream of KV events, which is read from its ZMQ socket."""

import json

import msgspec
import pytest
import torch
from safetensors.torch import save_file
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.lora.request import LoRARequest

import kvtier
from kvtier.integrations.routers import EventPublisher
from tests.support.event_stream import listening
from tests.system.vllm.engine import PAGE, core_of
from tests.system.vllm.models import prompt, save_tiny
from tests.system.vllm.offloading import stats, tier_of, with_kvtier

pytestmark = pytest.mark.vllm

BLOCKS = 200 // PAGE


@pytest.fixture
def endpoint(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('zmq')}/events"


def publishing(model, folder, endpoint, settings=None, **options):
    config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)
    return with_kvtier(model, folder, settings, kv_events_config=config, **options)


def on_flash(engine):
    return stats(engine)["tiers"]["ssd"]["blocks"]


def purge(engine, tenant):
    engine.call(lambda llm: tier_of(llm).thread.submit(tier_of(llm).store.cache.purge(tenant=tenant)).result())


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{layer}.lora_A.weight": torch.randn(8, 128), f"{layer}.lora_B.weight": torch.randn(64, 8)}
    save_file(weights, folder / "adapter_model.safetensors")
    return LoRARequest("sql", 1, str(folder))


def test_flash_is_announced_as_the_gpu_is_through_evictions_a_purge_a_restart_and_resets(tmp_path, endpoint):
    model, small = save_tiny(tmp_path / "model", "window"), {"ssd": {"capacity": "2MiB"}}
    with listening(endpoint) as router, publishing(model, tmp_path, endpoint, small) as engine:
        engine.generate_all([prompt(seed) for seed in range(2, 12)], 1)
        cold = engine.generate(prompt(1))
        engine.generate(prompt(1), 1, salt="acme")
        router.listen(0.3)
        router.until(lambda: len(router.held("STORAGE")) == on_flash(engine))
        flash, gpu = router.held("STORAGE"), router.held("GPU")
        chained = {block: said for block, said in flash.items() if said.kind == "full_attention"}
        assert 2 * BLOCKS <= len(chained) < 12 * BLOCKS, "flash has lost nothing"
        assert chained.items() <= gpu.items() and chained.keys() <= router.held("CPU").keys()
        assert [said.tokens for said in chained.values() if said.extra_keys == ["acme"]] == [prompt(1)[:PAGE]]
        tokens = {block_hash: said.tokens for (_, block_hash), said in gpu.items() if said.kind == "full_attention"}
        windows = {block: flash[block] for block in flash.keys() - chained.keys()}
        assert {(said.kind, said.window) for said in windows.values()} == {("sliding_window", 64)}
        assert all(said.tokens == tokens[block_hash] for (_, block_hash), said in windows.items())

        purge(engine, "acme")  # from here on the engine is idle
        router.until(lambda: len(router.held("STORAGE")) == on_flash(engine) < len(flash) - BLOCKS)
        before = router.held("STORAGE")
        assert not [said for said in before.values() if said.extra_keys]
    with listening(endpoint) as router, publishing(model, tmp_path, endpoint, small) as engine:
        router.until(lambda: len(router.held("STORAGE")) == on_flash(engine))
        after = router.held("STORAGE")
        # A restart also finds the blocks that were given up with an ancestor, as long as they lie in the log.
        assert before.items() <= after.items()
        assert not [group for group, own in router.orphans if (group, after[group, own].parent) in after]
        assert engine.generate(prompt(1)) == (cold.tokens, BLOCKS * PAGE)

        router.until(lambda: router.held("GPU"))
        assert engine.call(lambda llm: llm.reset_prefix_cache())
        engine.generate([1, 2], 1)  # vLLM publishes that all blocks are cleared at its next step
        router.until(lambda: not router.held("GPU"))
        router.listen(0.3)
        router.until(lambda: len(router.held("STORAGE")) == on_flash(engine))

        engine.call(lambda llm: core_of(llm).scheduler.reset_connector_cache())
        router.until(lambda: not router.held("STORAGE"))
        assert on_flash(engine)
        engine.generate(prompt(20), 1)
        router.until(lambda: [said.tokens for said in router.held("STORAGE").values()].count(prompt(20)[:PAGE]))


def test_states_are_announced_and_chunks_may_share_their_first_blocks(tmp_path, endpoint):
    model, settings = save_tiny(tmp_path / "model", "state"), {"chunk_tokens": 2 * PAGE}

    def of_kind(kind, medium="STORAGE"):
        return {block_hash: said for (_, block_hash), said in router.held(medium).items() if said.kind == kind}

    with listening(endpoint) as router, publishing(model, tmp_path, endpoint, settings) as engine:
        for tokens in prompt(1), prompt(1)[: 3 * PAGE] + prompt(2)[3 * PAGE :]:
            engine.generate(tokens, 1)
        router.until(lambda: len(of_kind("full_attention")) == 2 * BLOCKS - 3 and of_kind("mamba"))
        router.until(lambda: len(of_kind("mamba")) == on_flash(engine) - (BLOCKS - 1))
        assert of_kind("full_attention") == of_kind("full_attention", "GPU")
        assert of_kind("mamba").items() <= of_kind("mamba", "CPU").items()

        def discard_one_branch(llm):
            async def discard(cache):
                await cache.discard(next(event.keys for event in await cache.held())[1:2])

            tier_of(llm).thread.submit(discard(tier_of(llm).store.cache)).result()

        engine.call(discard_one_branch)
        router.until(lambda: len(of_kind("full_attention")) == BLOCKS)
        assert all(said.parent in {None, *of_kind("full_attention")} for said in of_kind("full_attention").values())


def test_an_adapters_rows_are_announced_by_name_until_its_files_change(tmp_path, endpoint):
    model, lora = save_tiny(tmp_path / "model", "full"), save_adapter(tmp_path / "adapter", 1)
    with listening(endpoint) as router, publishing(model, tmp_path, endpoint, enable_lora=True) as engine:
        engine.generate(prompt(1)[:40], 1)
        engine.generate(prompt(1)[:40], 1, lora_request=lora)
        router.until(lambda: len(router.held("STORAGE")) == 4)
        assert router.held("STORAGE") == router.held("GPU")
        assert [said.lora_name for said in router.held("STORAGE").values()].count("sql") == 2
        save_adapter(tmp_path / "adapter", 2)
        engine.call(lambda llm: llm.llm_engine.add_lora(lora))
        router.until(lambda: [said.lora_name for said in router.held("STORAGE").values()] == [None, None])


def test_vllms_decoder_reads_a_custom_loops_stream(endpoint):
    with (
        kvtier.BlockingBlockCache("loop", note_bytes=100) as cache,
        listening(endpoint, bind=True) as router,
        EventPublisher(cache, endpoint, connect=True),
    ):
        note = b'{"tokens": [1, 2], "adapter": "sql", "media": [["image", 1]]}'
        cache.put([b"key"], [b"bytes"], notes=[note], tenant="acme")
        router.until(lambda: router.blocks)
        cache.discard([b"key"], tenant="acme")
        router.until(lambda: not router.blocks)
    (stored,), (removed,) = (msgspec.msgpack.decode(own[2], type=KVEventBatch).events for own in router.messages)
    extra_keys, hashes = [("sql", ["image", 1], "acme")], stored.block_hashes
    assert stored == BlockStored(hashes, None, [1, 2], 2, None, "CPU", "sql", extra_keys, 0, "full_attention")
    assert removed == BlockRemoved(hashes, "CPU", 0)
