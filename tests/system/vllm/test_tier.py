"""kvtier under real engines with tiny models. A hit must give the tokens that an engine gives with no cache."""

import mmap
import time

import pytest

import kvtier
from tests.support.drives import Faults, is_index
from tests.system.vllm.engine import PAGE, core_of
from tests.system.vllm.models import prompt, save_tiny
from tests.system.vllm.offloading import forget, stats, tier_of, with_kvtier

pytestmark = pytest.mark.vllm

HIT = 192
EARLIER_USE = b"Z" * 64
"""Stands for another tenant's KV in the rows of vLLM's RAM tier."""
FAULTS, PREEMPTED = [], []  # of the engine's process


def wipe_loads(llm, group):
    """The control: zero one group's rows after each load, and say nothing."""
    store = tier_of(llm).store
    get = store.get

    async def wiping(request, keys, rows, generation):
        loaded = await get(request, keys, rows, generation)
        store._rows[[row for key, row in zip(keys, rows, strict=True) if key[-1] == group]] = 0
        return loaded

    store.get = wiping


@pytest.mark.parametrize(("kind", "ranks"), [("full", 1), ("window", 1), ("state", 2)])
def test_a_restarted_engine_hits_and_generates_the_same_tokens(kind, ranks, tmp_path):
    model = save_tiny(tmp_path / "model", kind)
    with with_kvtier(model, tmp_path, tensor_parallel_size=ranks) as engine:
        engine.call(lambda llm: tier_of(llm).store._rows[:64].fill(EARLIER_USE[0]))
        cold = engine.generate(prompt(1))
    with (tmp_path / "store/kvtier.store").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as raw:
        assert raw.find(EARLIER_USE) == -1
    with with_kvtier(model, tmp_path, tensor_parallel_size=ranks) as engine:
        assert (cold.cached, engine.generate(prompt(1))) == (0, (cold.tokens, HIT))
        assert stats(engine)["get"]["zero_copy_fallbacks"] == 0
        forget(engine)
        engine.call(lambda llm: wipe_loads(llm, 0))  # the first group is the window's or the state's, if there is one
        wiped = engine.generate(prompt(1))
        assert wiped.cached == HIT and wiped.tokens != cold.tokens


def test_two_replicas_on_two_drives_hit_each_others_rows_before_and_after_a_restart(tmp_path):
    model, drives = save_tiny(tmp_path / "model", "full"), [str(tmp_path / name) for name in ("nvme0", "nvme1")]
    settings = {"ssd": {"path": drives}}
    with with_kvtier(model, tmp_path, settings) as one, with_kvtier(model, tmp_path, settings) as other:
        cold = [engine.generate(prompt(seed)) for seed, engine in enumerate([one, other] * 3)]
        assert one.call(flushed) and other.generate(prompt(0)) == (cold[0].tokens, HIT)
    with with_kvtier(model, tmp_path, {"ssd": {"path": drives[::-1]}}) as restarted:
        assert [restarted.generate(prompt(seed)) for seed in range(6)] == [(own.tokens, HIT) for own in cold]
        links = stats(restarted)["links"]
        assert all(links[f"ssd{number}_read"]["moved_bytes"] for number in range(2))


@pytest.mark.parametrize("is_encrypted", [True, False])
def test_an_encrypted_store_hits_and_has_none_of_the_rows_bytes(is_encrypted, tmp_path):
    (key := tmp_path / "kv.key").touch(0o600)
    key.write_text("5c" * 32)
    settings = {"ssd": {"key_file": str(key) if is_encrypted else None}}
    with with_kvtier(save_tiny(tmp_path / "model", "full"), tmp_path, settings) as engine:
        cold = engine.generate(prompt(1))
        sample = engine.call(lambda llm: next(row[:64].tobytes() for row in tier_of(llm).store._rows if row.any()))
        forget(engine)
        assert engine.generate(prompt(1)) == (cold.tokens, HIT)
    with (tmp_path / "store/kvtier.store").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as raw:
        assert (raw.find(sample) == -1) == is_encrypted


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_only_bfloat16_rows_are_packed_and_they_give_the_same_tokens(dtype, tmp_path):
    with with_kvtier(save_tiny(tmp_path / "model", "full"), tmp_path, dtype=dtype, block_size=6 * PAGE) as engine:
        engine.generate(prompt(1))
        from_own_cache = engine.generate(prompt(1))
        forget(engine)
        assert engine.generate(prompt(1)) == from_own_cache and from_own_cache.cached == HIT
        ssd = stats(engine)["tiers"]["ssd"]
        assert ssd["read_bytes"] and (ssd["saved_bytes"] > 0) == (dtype == "bfloat16")


def flushed(llm):
    return (tier := tier_of(llm)).thread.submit(tier.store.cache.flush()).result()


def with_faults():
    FAULTS.append(Faults(pytest.MonkeyPatch()))


def hang(kinds):
    FAULTS[0].hung, FAULTS[0].only = set(kinds), lambda commands: not is_index(commands)


def release(llm):
    async def on_the_loop():
        FAULTS[0].release()

    tier_of(llm).thread.submit(on_the_loop()).result()


def note_preemptions(llm):
    end = (tier := tier_of(llm)).on_schedule_end
    tier.on_schedule_end = lambda context: PREEMPTED.extend(context.preempted_req_ids) or end(context)


def count_preempted(llm):
    return len(PREEMPTED)


def bytes_of_row(llm, number):
    return tier_of(llm).store._rows[number, :64].tobytes()


@pytest.mark.xdist_group("one engine")
class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("engine")

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, folder):
        model, settings = save_tiny(folder / "model", "full"), {"transfer": {"timeout": 2}}
        options = {"num_gpu_blocks_override": 36, "scheduler_cls": "kvtier.integrations.vllm.LearnedScheduler"}
        with with_kvtier(model, folder, settings, before=with_faults, **options) as engine:
            yield engine

    def test_the_schedulers_policy_orders_the_ram_tier_too(self, engine):
        policy = engine.call(lambda llm: type(core_of(llm).scheduler.connector._manager.primary_tier._policy).__name__)
        assert policy == "LearnedCachePolicy"

    def test_damage_is_a_shorter_hit_and_is_mended(self, engine, folder):
        forget(engine)
        cold = engine.generate(tokens := prompt("damaged"))
        sixth = engine.call(lambda llm: bytes_of_row(llm, 5))
        forget(engine)
        with (folder / "store/kvtier.store").open("r+b") as file, mmap.mmap(file.fileno(), 0) as raw:
            raw[raw.find(sixth)] ^= 1
            raw.flush()
        assert engine.generate(tokens) == (cold.tokens, 5 * PAGE)
        forget(engine)
        assert engine.generate(tokens) == (cold.tokens, HIT)

    def test_salts_are_tenants_that_a_purge_tells_apart(self, engine, folder):
        tokens = prompt("salted")
        answers = [engine.generate(tokens, salt=salt) for salt in ("acme", "other", None)]
        assert [answer.cached for answer in answers] == [0, 0, 0]
        forget(engine)
        with kvtier.BlockingBlockCache("outside", kvtier.Settings(ssd={"path": folder / "store"})) as cache:
            cache.purge(tenant="acme")
        for salt, cached in (("acme", 0), ("other", HIT), (None, HIT)):
            assert engine.generate(tokens, salt=salt) == (answers[0].tokens, cached)

    def test_a_head_that_only_the_gpu_still_has_is_stored_again(self, engine):
        engine.generate(head := prompt("head", 100))
        engine.call(lambda llm: tier_of(llm).thread.submit(tier_of(llm).store.cache.purge(everything=True)).result())
        first = engine.generate(tokens := head + prompt("tail", 100))
        forget(engine)
        assert (first.cached, engine.generate(tokens)) == (96, (first.tokens, HIT))

    def test_the_next_turn_hits_the_answer_too(self, engine):
        answer = engine.generate(tokens := prompt("turn", 100), count=40)
        forget(engine)
        assert engine.generate(tokens + answer.tokens + [7] * 9).cached == 128

    def test_preempted_requests_go_on_with_the_same_tokens(self, engine):
        prompts = [prompt(f"crowd {number}", 120) for number in range(4)]
        engine.call(note_preemptions)
        together = engine.generate_all(prompts, count=40)
        assert engine.call(count_preempted) > 0
        assert [answer.tokens for answer in together] == [
            engine.generate(own, 40, salt="alone").tokens for own in prompts
        ]

    def test_a_hung_drive_is_a_miss_and_its_rows_are_kept_from_reuse_until_it_lets_go(self, engine):
        def held_back(llm):
            core_of(llm).step_fn()
            return core_of(llm).scheduler.connector._manager.primary_tier.num_deferred_release_chunks

        cold = engine.generate(tokens := prompt("hung"))
        forget(engine)
        engine.call(lambda _: hang(["read"]))
        assert engine.generate(tokens, settle=False) == (cold.tokens, 0)
        assert engine.call(held_back) == HIT // PAGE
        engine.call(release)
        forget(engine)
        assert engine.call(held_back) == 0
        while not stats(engine)["tiers"]["ssd"]["in_service"]:
            time.sleep(0.1)
        assert engine.generate(tokens) == (cold.tokens, HIT)


def test_hung_writes_leave_half_of_the_ram_tier_to_new_prompts(tmp_path):
    settings = {"host": {"capacity": "1MiB"}, "transfer": {"timeout": 100}}
    with with_kvtier(save_tiny(tmp_path / "model", "full"), tmp_path, settings, before=with_faults) as engine:
        rows = engine.call(lambda llm: len(tier_of(llm).store._rows))
        engine.generate(prompt("opens the stream"))
        engine.call(lambda _: hang(["write"]))
        for number in range(rows * PAGE // HIT + 1):
            engine.generate(prompt(number), 2, settle=False)
        cold = engine.generate(tokens := prompt("last"), settle=False)
        engine.generate([11, 12], settle=False)  # its steps end the copies from the GPU
        assert engine.call(lambda llm: llm.reset_prefix_cache())
        assert engine.generate(tokens, settle=False) == (cold.tokens, HIT)
        engine.call(release)
        forget(engine)
        engine.generate(tokens)
        forget(engine)
        assert engine.generate(tokens) == (cold.tokens, HIT)


def test_two_engines_share_rows_through_valkey_and_the_second_copies_them_to_its_flash(tmp_path, valkey):
    model, shared = save_tiny(tmp_path / "model", "window"), {"url": valkey.url, "timeout": 20}
    (first := tmp_path / "first").mkdir()
    with with_kvtier(model, first, {"ssd": None, "shared": shared}) as engine:
        cold = engine.generate(prompt(1))
    with with_kvtier(model, tmp_path, {"shared": shared}) as engine:
        for served in ("shared", "ssd"):
            assert engine.generate(prompt(1)) == (cold.tokens, HIT)
            assert stats(engine)["tiers"][served]["hits"] == HIT // PAGE
            forget(engine)
