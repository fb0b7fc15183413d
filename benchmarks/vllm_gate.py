"""`kvtier gate` on two vLLM servers, CPU-only: one with kvtier, and one with no offloading. Options go to the gate."""

import subprocess
import sys
from contextlib import ExitStack

import harness

from kvtier.integrations.vllm.config import flags
from tests.system.engine_environment import ROOT
from tests.system.vllm.offloading import settings_file
from tests.system.vllm.server import serving

# A token takes 45 KiB. So the documents outgrow vLLM's own tiers, which hold 1,456 tokens each.
SERVER = ["--disable-uvicorn-access-log"]
SETTINGS = {"host": {"capacity": "64MiB"}, "ssd": {"capacity": "4GiB"}}
WORKLOAD = """
    --concurrency 1,2 --rounds 4 --output-tokens 4 --short-tokens 64 --short-requests 2 --long-tokens 448
    --long-requests 1 --documents 10 --document-tokens 448 --reuse-requests 2 --soak 5m --soak-concurrency 1
    --read-bandwidth 2GB/s --read-latency 200us --drive-sample 1GiB
"""

if __name__ == "__main__":
    options = [option for option in sys.argv[1:] if option != "--against-itself"]
    with harness.scratch(".") as folder, ExitStack() as stack:
        quiet = {"VLLM_LOGGING_LEVEL": "WARNING"}
        candidate = baseline = stack.enter_context(serving(*SERVER, **quiet))
        if "--against-itself" not in sys.argv:
            settings = settings_file(folder.absolute(), **SETTINGS)
            candidate = stack.enter_context(serving(*SERVER, *flags(settings), **quiet))
            options += ["--store", folder / "store"]
        gate = [ROOT / ".venv/bin/kvtier", "gate", candidate.url, "--baseline", baseline.url]
        print("CPU-only: a GPU would recompute far faster, so the gain does not carry over to one.", flush=True)
        sys.exit(subprocess.run([*gate, *WORKLOAD.split(), *options], check=False).returncode)
