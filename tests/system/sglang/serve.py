"""SGLang's launcher on a CPU. The ranks are spawned, and import this again."""

import os
import sys

from kvtier.integrations.sglang.plugin import HOOK_STATE
from tests.system.sglang import cpu

if os.environ.get("TEST_MLA"):
    cpu.absorb_mla()

if os.environ.get("TEST_MANY_PROMPTS"):  # as if so many came that each is forgotten before its pages are written
    HOOK_STATE.tenants.set = lambda names, tenant: None

if __name__ == "__main__":
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
