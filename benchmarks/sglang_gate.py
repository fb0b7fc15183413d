"""`kvtier gate` on two SGLang servers on the CPU, one with kvtier and one without. Options go to the gate."""

import subprocess
import sys
from contextlib import ExitStack

import harness

from tests.system.engine_environment import ROOT
from tests.system.sglang.server import backend_flags, serving

# The documents outgrow SGLang's own tiers, which hold 2,048 and 4,096 tokens.
SERVER = ["--max-total-tokens", 2048, "--context-length", 1500, "--sleep-on-idle"]
WORKLOAD = """
    --concurrency 1,2 --rounds 4 --output-tokens 8 --short-tokens 64 --short-requests 4 --long-tokens 1024
    --long-requests 1 --documents 12 --document-tokens 768 --reuse-requests 2 --soak 10m --soak-concurrency 1
    --read-bandwidth 2GB/s --read-latency 200us --drive-sample 1GiB
"""

if __name__ == "__main__":
    options = [option for option in sys.argv[1:] if option != "--against-itself"]
    with harness.scratch(".") as folder, ExitStack() as stack:
        quiet = {"log": subprocess.DEVNULL}
        candidate = baseline = stack.enter_context(serving(*SERVER, port=30500, **quiet))
        if "--against-itself" not in sys.argv:
            flags = backend_flags(folder.absolute(), {"chunk_tokens": 64, "ssd": {"capacity": "4GiB"}})
            candidate = stack.enter_context(serving(*SERVER, *flags, port=30600, **quiet))
            options += ["--store", folder / "store"]
        gate = [ROOT / ".venv/bin/kvtier", "gate", candidate.url, "--baseline", baseline.url]
        sys.exit(subprocess.run([*gate, *WORKLOAD.split(), *options], check=False).returncode)
