"""Runs the manual's Python and shell blocks, each in a directory of its own with what its page takes for granted."""

import ast
import asyncio
import gzip
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import prometheus_client
import pytest
import torch

import kvtier
from kvtier.eviction import POLICIES
from kvtier.placement import STRATEGIES
from kvtier.tiers import registry
from tests.support import manual, models
from tests.support.blocks import chain, payloads

pytestmark = pytest.mark.slow

SPEC = kvtier.KVSpec(model="org/name", layers=2, kv_heads=2, head_dim=4, dtype="float32")
TOKENS, PAGE_TOKENS = 512, 16
DRIVE = "/mnt/nvme"

RUN = {"kvtier", "openssl", "umask", "zstdcat", "python serve.py"}
LEFT_OUT = {
    r"^(make|\.ci/run|\.venv/bin/)": "CI runs it",
    r"^pip |^git clone ": "test_demo.py installs kvtier",
    r"^kvtier demo": "test_demo.py runs it",
    r"^kvtier gate": "it needs servers, which tests/tools/gate has",
    r"sglang\.launch_server": "tests/system/sglang starts servers with these flags",
    r"vllm serve ": "tests/system/vllm starts servers with these flags",
    r"^valkey-(server|cli) ": "the shared tier's tests start servers of their own",
    r"/dev/|^nvme ": "it needs a drive, which `make fdp` has",
    r"^docker ": "its page says that it is not tested",
}

# Replays are cut short, and later options win. The stand-in for zstdcat reads a trace that is not compressed.
SHELL = r"""
set -euo pipefail
kvtier() {
    case "$*" in
        wear*--drive*) set -- "$@" --drive 64GiB --unit 256MiB --placement phase ;;
        wear*) set -- "$@" --placement phase ;;
    esac
    case "$*" in *generated:*) set -- "$@" --requests 300 ;; esac
    python -m kvtier "$@"
}
zstdcat() { cat "${1%.zst}"; }
"""
SERVE = """
import kvtier
with kvtier.BlockingBlockCache("serve", kvtier.Settings()) as cache:
    for turn in range(1, 40):
        keys = [b"%d %d" % (turn % 3, depth) for depth in range(turn)]
        cache.get(keys, [bytearray(8) for _ in keys])
        cache.put(keys, [bytes(8) for _ in keys])
"""


def left_out(line):
    return any(re.search(pattern, line) for pattern in LEFT_OUT)


def at_home(block, code, home):
    """Keep a block small, in its own directory, and on this machine."""
    assert not re.search(r"\w://|/dev/", code), f"{block} names a server or a device, so say why it is not run"
    code = re.sub(r"""(capacity[": ]+)\d+[GT]iB""", r"\g<1>16MiB", code)
    return code.replace(DRIVE, f"{home}/nvme").replace("/var/tmp", str(home))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(kvtier.__file__).parents[1]))
    requests = [
        {"timestamp": 1000 * at, "input_length": 4096, "output_length": 600, "hash_ids": [at * at % 211, *range(7)]}
        for at in range(300)
    ]
    config = {"num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    (model := tmp_path / "models/Qwen3-32B").mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(config))
    Path("trace.jsonl").write_text(trace := "\n".join(map(json.dumps, requests)))
    Path("conversation_trace.jsonl.gz").write_bytes(gzip.compress(trace.encode()))
    Path("serve.py").write_text(SERVE)
    Path("kv.toml").write_text(f'[ssd]\npath = "{tmp_path}/nvme/kv"\ncapacity = "8MiB"\n')
    with kvtier.BlockingBlockCache("manual", kvtier.Settings.from_file("kv.toml")) as cache:
        cache.put(keys := chain("acme", 2), payloads(keys), tenant="acme")
    return tmp_path


@pytest.fixture
async def given(home, monkeypatch):
    """The names that a Python block may use without making them."""
    servers, start = [], prometheus_client.start_http_server
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    monkeypatch.setattr(
        prometheus_client, "start_http_server", lambda _, *rest: servers.append(start(0, "127.0.0.1")[0])
    )
    settings, tokens, keys = kvtier.Settings(host={"capacity": "8MiB"}), list(range(TOKENS)), chain("manual", 2)
    pool = torch.randn(SPEC.layers, 2, TOKENS // PAGE_TOKENS, PAGE_TOKENS, SPEC.kv_heads, SPEC.head_dim)
    async with kvtier.KVCache(SPEC, settings) as cache:
        yield SimpleNamespace(
            kvtier=kvtier,
            spec=SPEC,
            settings=settings,
            cache=cache,
            tokens=tokens,
            prompt=tokens,
            token=1,
            answer=[1],
            seconds=0.1,
            kv=torch.randn(SPEC.shape(TOKENS)),
            keys=keys,
            buffers=list(map(bytearray, payloads(keys))),
            model=models.tiny(),
            input_ids=models.prompt(300),
            pool=pool,
            table=list(range(TOKENS // PAGE_TOKENS)),
            per_layer=list(pool.permute(0, 2, 1, 4, 3, 5)),
            k_layers=list(pool[:, 0].flatten(1, 2)),
            v_layers=list(pool[:, 1].flatten(1, 2)),
        )
    for server in servers:
        server.shutdown()
        server.server_close()


def runnable(language):
    return [block for block in manual.blocks(language) if not block.excuse and "asyncio.run(" not in block.code]


async def run_python(block, names, home):
    code = compile(at_home(block, block.code, home), str(block), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, names)
    else:
        await asyncio.to_thread(exec, code, names)


@pytest.mark.parametrize("block", runnable("python"), ids=str)
async def test_a_python_block_runs(block, given, home):
    # CONTRIBUTING.md adds to these.
    with (
        mock.patch.dict(POLICIES),
        mock.patch.dict(STRATEGIES),
        mock.patch.object(registry, "TIER_TYPES", [*registry.TIER_TYPES]),
    ):
        await run_python(block, vars(given) | {"__name__": "__main__"}, home)


async def test_each_paged_form_on_the_api_page_holds_the_same_kv(given):
    (block,) = (block for block in manual.blocks("python") if block.code.startswith("kvtier.Paged("))
    for tenant, line in enumerate(block.code.splitlines()):
        await given.cache.put(given.tokens, eval(line, vars(given)), tenant=str(tenant))
        assert torch.equal((await given.cache.get(given.tokens, tenant=str(tenant))).kv, given.pool.flatten(2, 3))


def test_the_readmes_program_prints_what_it_says(home):
    (block,) = (block for block in manual.blocks("python") if "asyncio.run(" in block.code)
    runs = [subprocess.check_output([sys.executable, "-c", block.code], text=True) for _ in range(2)]
    assert runs == ["1024 {'host': 1024}\n", "1024 {'ssd': 1024}\n"]


def run_shell(block, home):
    lines = [line for line in block.lines() if not left_out(line)]
    for words in (words for line in lines for words in manual.commands(line)):
        assert {words[0], " ".join(words)} & RUN, f"{block}: have `{words[0]}` run here, or say why not"
    script = at_home(block, "\n".join(lines), home)
    done = subprocess.run(["bash", "-c", SHELL + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("block", [block for block in runnable("sh") if not all(map(left_out, block.lines()))], ids=str)
def test_a_shell_block_runs(block, home):
    run_shell(block, home)


async def test_control_blocks_that_fail_or_would_leave_this_machine_are_noticed(given, home):
    def block(language, code):
        return manual.Block("page.md", 1, language, code, None)

    with pytest.raises(TypeError):
        await run_python(block("python", "await cache.get(tokens, tennant='acme')"), vars(given), home)
    with pytest.raises(AssertionError, match="names a server"):
        await run_python(block("python", "url = 'valkey://127.0.0.1:1'"), {}, home)
    with pytest.raises(AssertionError, match="missing"):
        run_shell(block("sh", "kvtier simulate missing.jsonl\numask"), home)
    with pytest.raises(AssertionError, match="say why not"):
        run_shell(block("sh", "true"), home)
