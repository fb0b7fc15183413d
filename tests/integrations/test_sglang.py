"""The parts of the SGLang backend that need no SGLang. tests/system/sglang has the rest."""

import json
import shlex
import subprocess
from enum import StrEnum
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import kvtier
from kvtier import KVTierError
from kvtier.cli import main
from kvtier.integrations.sglang import pages, plugin, weights
from kvtier.integrations.sglang.config import BackendConfig
from kvtier.integrations.sglang.hits import restorable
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


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 4))
def test_a_trailing_pool_restores_where_its_window_is_whole(has, window):
    transfer = SimpleNamespace(name="swa", hit_policy=Policy.trailing_pages, keys=["?"] * window)
    ends = [end for end in range(1, len(has) + 1) if all(has[max(end - window, 0) : end])]
    assert restorable(len(has), [transfer], [has]) == (ends, {"swa": max(ends, default=0)})


def test_block_groups_have_their_own_verdict_and_never_shorten_the_hit():
    transfer = SimpleNamespace(name="c128", hit_policy=Policy.block_groups, block_pages=2)
    assert restorable(6, [transfer], [[False, True, False, False, False, True]]) == ([1, 2, 3, 4, 5, 6], {"c128": 2})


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
        from kvtier.integrations.sglang import weights
        os.chdir(sys.argv[1]); os.system(sys.argv[2])
        print(weights.changed_since_start(weights.model_files(weights.Path("served"))))
    """
    assert processes.run(code, tmp_path, swap).stdout.strip() == str(noticed)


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
