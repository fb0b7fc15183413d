"""The parts of the SGLang backend that need no SGLang. tests/system/sglang has the rest."""

import json
import shlex
import subprocess
from enum import StrEnum
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import kvtier
from kvtier import KVTierError
from kvtier.cli import main
from kvtier.integrations import weights
from kvtier.integrations.sglang import pages, plugin
from kvtier.integrations.sglang.config import BackendConfig
from tests.support import processes

Policy = StrEnum("Policy", "all_pages trailing_pages block_groups")


@pytest.mark.parametrize("host", ["", '[host]\ncapacity = "1GiB"\n'])
def test_the_printed_flags_survive_a_shell_and_lead_back_to_the_settings(tmp_path, host):
    (path := tmp_path / "it's $mine.toml").write_text(f'{host}[ssd]\npath = "/mnt/kv"\n')
    words = shlex.split(CliRunner().invoke(main, ["sglang-flags", str(path)]).stdout)
    assert words == json.loads(CliRunner().invoke(main, ["sglang-flags", str(path), "--json"]).stdout)["flags"]
    assert str(BackendConfig.read(json.loads(words[-1])).settings.ssd.path) == "/mnt/kv"
    assert ("buffer_only" in words) == bool(host)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({}, "needs the key kvtier"),
        ({"kvtier": 5}, "a mapping of settings or a file's path"),
        ({"kvtier": "missing.toml"}, "missing.toml"),
        ({"kvtier": {"ssd": {"path": "p", "capacity": "64"}}}, "ssd.capacity: '64' has no unit"),
        ({"kvtier": {"hots": {}}}, "hots: there is no such setting"),
        ({"kvtier": {"hbm": {"capacity": "1GiB"}}}, "Leave hbm out"),
        ({"kvtier": {}, "kvtier_wieghts": "a"}, "kvtier_wieghts"),
        ({"kvtier": {}, "kvtier_weights": 2}, "kvtier_weights must be"),
    ],
)
def test_a_bad_config_is_refused_by_its_key(extra, cause):
    with pytest.raises(KVTierError, match=cause):
        BackendConfig.read(extra)


NAMES = [f"page {number}" for number in range(9)]
KV, OTHER = bytes(range(16)), bytes(range(16, 32))


def store_pages(span):
    assert all(*pages.store([span], tenant=None, decode_pages=0, prompt_pages=len(NAMES), admit=True))


def allowed(view, **transfer):
    return pages.look_up(view, pages.as_keys(NAMES), [(OTHER, SimpleNamespace(**transfer))])


@pytest.mark.parametrize("form", ["before its KV pages", "as release 0.1 stored it"])
def test_a_trailing_pool_restores_where_its_window_is_whole(store, form):
    settings = kvtier.Settings(ssd={"path": store, "capacity": "8MiB"})
    with pages.open_cache(KV, settings) as cache:
        for at in (0, 2, 3, 4, 6, 7, 8):
            own = [NAMES[at]], [NAMES[at].encode()], NAMES[:at]
            if form == "before its KV pages":
                store_pages(pages.PageSpan(cache.scoped(KV), *own, is_kv=False, part=OTHER))
            else:
                store_pages(pages.PageSpan(cache.scoped(OTHER), *own, chained=False))
        store_pages(pages.PageSpan(cache.scoped(KV), NAMES[:8], [b"kv"] * 8))
    with pages.open_cache(KV, settings) as cache:
        kv = cache.scoped(KV)
        assert allowed(kv, hit_policy=Policy.trailing_pages, keys=["?"] * 2) == [[*range(1, 9)], [1, 4, 5, 8]]
        assert allowed(kv, hit_policy=Policy.all_pages)[1] == [1]
        span = pages.PageSpan(kv, NAMES[3:6], buffers := [bytearray(6) for _ in range(3)], part=OTHER)
        assert pages.load([span], 6) == [[True, True, False]]
        assert buffers[:2] == [b"page 3", b"page 4"]
        kv.purge(prefix=pages.as_keys(NAMES), start=4)
        assert pages.load([span], 6) == [[True, form != "before its KV pages", False]]


def test_a_pool_of_groups_restores_as_far_as_its_leading_groups_are_whole():
    with pages.open_cache(KV, kvtier.Settings(host={"capacity": "1MiB"})) as cache:
        store_pages(pages.PageSpan(cache.scoped(KV), NAMES, [b"kv"] * 9))
        store_pages(pages.PageSpan(cache.scoped(OTHER), [NAMES[1], NAMES[3], NAMES[7]], [b"g"] * 3, chained=False))
        assert allowed(cache.scoped(KV), hit_policy=Policy.block_groups, block_pages=2)[1] == [2, 4]


def test_pages_are_stored_under_the_keys_and_the_owner_that_release_0_1_gave_them(store):
    settings = kvtier.Settings(ssd={"path": store, "capacity": "8MiB"})
    with pages.open_cache(bytes(range(16)), settings) as cache:
        view = cache.scoped(bytes(range(16, 32)))
        for span in pages.PageSpan(view, ["a" * 64], [b"1"]), pages.PageSpan(view, ["b" * 64], [b"2"], ["a" * 64]):
            assert pages.store([span], tenant="acme", decode_pages=0, prompt_pages=2, admit=True) == [[True]]
    keys = ["69412640a1dc8f93496e03ab46b672dd", "b6846fc970e313a279e5177d72aada4b"]
    namespace, tenant = "cef757d654a3b7788680acb24162d606", "d9418b7973d4f872037262d2dd889a8a"
    with pages.open_cache(bytes(range(16)), settings) as cache:
        (index,) = cache._inner._engine.tiers.indexes()
        first, second = index.stored(list(map(bytes.fromhex, keys)))
        assert index.tree.parent[second] == first
        assert index.tags.scope_at(second).hex() == namespace + tenant


def test_weights_are_read_once_and_any_change_to_them_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    assert weights.model_files(model) == []
    (model / "model.safetensors").write_bytes(bytes(100_000))
    first = weights.checksum(files := weights.model_files(model))
    with monkeypatch.context() as patch:
        patch.setattr(weights, "_read", None)
        assert weights.checksum(files) == first
    (model / "new").write_bytes(bytes(99_999) + b"\1")
    (model / "new").rename(model / "model.safetensors")
    assert weights.checksum(files) != first


@pytest.mark.parametrize(
    ("swap", "noticed"),
    [("touch log", False), ("mv v1 old; mv v2 v1", True), ("ln -sfn v2 current", True), ("echo >> v1/model.bin", True)],
)
def test_weights_that_are_swapped_after_the_start_are_noticed(tmp_path, swap, noticed):
    made = "mkdir v1 v2; touch v1/model.bin v2/model.bin; ln -s v1 current; ln -s current served; sleep 0.05"
    subprocess.run(made, shell=True, cwd=tmp_path, check=True)
    code = """
        from kvtier.integrations import weights
        os.chdir(sys.argv[1]); os.system(sys.argv[2])
        print(weights.changed_since_start(weights.model_files(weights.Path("served"))))
    """
    assert processes.run(code, tmp_path, swap).stdout.strip() == str(noticed)


def test_a_pages_adapter_is_found_by_the_id_in_its_extra_key(monkeypatch):
    monkeypatch.setattr(plugin, "HOOK_STATE", state := plugin.HookState())
    plugin._before_loading_adapter(None, SimpleNamespace(lora_id=(lora_id := "5a" * 16), lora_name="sql"))
    state.backends = 1
    extra_keys = [None, "the caller's", lora_id, f"a|b{lora_id}", f"{lora_id}|elastic_ep_size=8"]
    core = SimpleNamespace(prefetch_anchor_info=lambda key: (key, None), get_hash_values=lambda key: [str(key)])
    for key in extra_keys:
        plugin._before_write_from_tree(SimpleNamespace(tree_core=core), key)
    assert [state.adapters.get(str(key)) for key in extra_keys] == [None, None, "sql", "sql", "sql"]


def test_a_pages_tenant_is_known_when_it_is_offered_however_many_prompts_came_since(monkeypatch):
    monkeypatch.setattr(plugin, "HOOK_STATE", state := plugin.HookState())
    state.backends = 1

    def offer(page, salt):
        core = SimpleNamespace(prefetch_anchor_info=lambda _: (None, salt), get_hash_values=lambda _: [page])
        plugin._before_write_from_tree(SimpleNamespace(tree_core=core), 7)
        return state.tenant_of(page, "first page")

    assert state.tenant_of("never offered", "first page") == ""
    state.tenants.set(["first page", "sglang-mm-v1:digest"], "acme")
    assert offer("with media", "sglang-mm-v1:digest") == "acme"
    for number in range(3):
        state.tenants.set((f"{number} {prompt}" for prompt in range(1 << 16)), "other")
    assert state.tenants.get("first page") is None
    assert (offer("a", "acme"), offer("b", None), offer("c", "sglang-mm-v1:digest")) == ("acme", "", None)
