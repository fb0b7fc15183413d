"""The real server on the real model. One server writes a document, and two later ones read it back."""

import json

import pytest

import kvtier
from kvtier.integrations.prometheus import Collector
from kvtier.tiers.ssd.admin.survey import survey
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.store import header
from tests.support.valkey import Valkey
from tests.system.engine_process import wait_for
from tests.system.sglang.server import PAGE, backend_flags, prompt, serving

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

DOCUMENT = prompt("document")
HIT = 384  # its whole pages, short of the last token, which is always computed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("shared") / "valkey") as server:
        yield server


@pytest.fixture(scope="module")
def first_answer(folder, valkey):
    """The first server leaves the document in its store and in Valkey: once for no tenant, and once for acme."""
    with serving(*sharing_flags(folder, valkey)) as server:
        answer = server.generate(DOCUMENT)
        assert server.generate(DOCUMENT, cache_salt="acme").from_storage == 0
        server.forget()
        wait_for(lambda: len(valkey.heads()) >= 2 * len(DOCUMENT) // PAGE)
    return answer


def sharing_flags(folder, valkey):
    return backend_flags(folder, {"shared": {"url": valkey.url, "timeout": 20}})


def open_store(folder):
    return kvtier.BlockingBlockCache("outside", kvtier.Settings(ssd={"path": folder / "store"}))


def test_two_servers_with_stores_of_their_own_share_a_prefix_through_valkey(tmp_path, valkey, first_answer):
    with serving(*sharing_flags(tmp_path, valkey)) as other:
        answer = other.generate(DOCUMENT, cache_salt="acme")
        assert (first_answer.from_storage, answer.from_storage) == (0, HIT) and answer.agrees_with(first_answer, 1e-4)
        assert other.again(DOCUMENT, cache_salt="acme").from_storage == HIT
        wait_for(lambda: other.metric("kvtier_hit_blocks_total", tier="ssd") == HIT / PAGE)
        assert other.metric("kvtier_hit_blocks_total", tier="shared") == HIT / PAGE

        other.forget()
        with kvtier.BlockingBlockCache("outside", kvtier.Settings(shared={"url": valkey.url})) as cache:
            cache.purge(tenant="acme")
        wait_for(lambda: not other.metric("kvtier_tier_used_bytes", tier="ssd"))
        assert other.generate(DOCUMENT, cache_salt="acme").from_storage == 0
        valkey.kill()
        assert other.again(prompt("no server", 100)).tokens


class TestAfterARestart:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder, first_answer):
        with serving(*backend_flags(folder), TEST_MANY_PROMPTS="1") as server:
            yield server

    def test_a_storage_hit_has_the_first_runs_tokens_and_logprobs(self, server, first_answer):
        answer = server.generate(DOCUMENT)
        assert (first_answer.from_storage, answer.from_storage) == (0, HIT)
        assert answer.agrees_with(first_answer, 1e-4)

    def test_the_store_shows_the_model_by_name(self, server, folder):
        (held,) = survey(folder / "store")["namespaces"]
        assert held["model"] == server.call("GET", "/model_info").json()["model_path"] and held["revision"]
        assert (held["rank"], held["spec"]["page_size"]) == ("0/1", str(PAGE))

    def test_all_of_kvtiers_metrics_are_on_the_servers_page(self, server, folder):
        wait_for(lambda: server.metric("kvtier_hit_blocks_total", tier="ssd", tp_rank="0") == HIT / PAGE)
        assert server.metric("kvtier_link_moved_bytes_total", link="ssd_read") > 0
        assert server.metric("kvtier_latency_seconds_count", source="ssd") == 1
        assert server.metric("sglang:prefetch_pgs_sum") == HIT / PAGE
        with open_store(folder) as cache:
            expected = {sample.name for family in Collector(cache).collect() for sample in family.samples}
        assert expected <= {sample.name for sample in server.samples()}

    def test_a_prompt_that_misses_lowers_the_hit_rate(self, server):
        def missed():
            return server.metric("kvtier_asked_blocks_total", call="get") - server.metric("kvtier_hit_blocks_total")

        assert missed() == 0 and server.generate(prompt("new", 100)).from_storage == 0
        wait_for(lambda: missed() == 96 / PAGE)

    def test_the_plug_in_marks_decoded_pages(self, server):
        decoded = server.metric("kvtier_decode_blocks_total", tier="ssd")
        question = prompt("question", 64)
        reply = server.generate(question, 36).tokens
        assert server.again([*question, *reply, 5]).from_storage == 96
        wait_for(lambda: server.metric("kvtier_decode_blocks_total", tier="ssd") == decoded + 2)

    def test_the_plug_in_lets_a_tenant_be_purged_however_many_prompts_came_between(self, server, folder):
        question = prompt("private", 100)
        assert [server.generate(question, cache_salt=salt).from_storage for salt in ("acme", "other")] == [0, 0]
        assert server.again(question, cache_salt="acme").from_storage == 96
        server.forget()
        with open_store(folder) as cache:
            cache.purge(tenant="acme")
        assert [server.generate(question, cache_salt=salt).from_storage for salt in ("acme", "other")] == [0, 96]

    def test_detach_and_attach_work_and_a_bad_config_is_refused_by_name(self, server, folder):
        def attach(config):
            return server.call(
                "PUT",
                "/hicache/storage-backend",
                hicache_storage_backend="dynamic",
                hicache_storage_backend_extra_config_json=json.dumps(config),
            )

        config = json.loads(backend_flags(folder)[-1])
        server.when_idle("DELETE", "/hicache/storage-backend")
        assert server.again(DOCUMENT[:100]).from_storage == 0
        server.forget()
        assert "ssd.size: there is no such setting" in attach(config | {"kvtier": {"ssd": {"size": 1}}}).text
        assert attach(config).ok
        assert server.again(DOCUMENT).from_storage == HIT

    def test_damaged_bytes_give_a_recompute_with_the_right_answer(self, server, folder, first_answer):
        server.forget()
        layout = Superblock.decode(header.read(path := folder / "store/kvtier.store"), path)
        with path.open("r+b") as file:  # the document came first, so this is in the middle of it
            file.seek(layout.data_offset(2) + 12345)
            file.write(b"\x7f" * 4096)
        answer = server.generate(DOCUMENT)
        assert 0 < answer.from_storage < HIT and answer.agrees_with(first_answer, 1e-4)
        wait_for(lambda: server.metric("kvtier_damaged_blocks_total", tier="ssd") == 1)
        assert server.again(DOCUMENT).from_storage == HIT

    def test_clear_takes_this_servers_pages_and_no_others(self, server, folder):
        with open_store(folder) as cache:
            cache.put([b"key"], [b"value"])
            server.forget()
            server.when_idle("POST", "/hicache/storage-backend/clear")
            assert server.generate(DOCUMENT[:100]).from_storage == 0
            assert server.again(DOCUMENT[:100]).from_storage == 96
            assert cache.get([b"key"], [bytearray(5)]).blocks == 1
