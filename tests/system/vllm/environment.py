"""Runs Python with vLLM on the CPU, and no network but loopback: `python -m tests.system.vllm.environment ARGS`."""

import os

from tests.system.engine_environment import EngineEnvironment

_ENVIRONMENT = EngineEnvironment("vllm")
HOME = _ENVIRONMENT.home

_ENTRY_POINTS = """
[vllm.platform_plugins]
kvtier_tests = tests.system.vllm.cpu:platform
[vllm.general_plugins]
kvtier_tests = tests.system.vllm.cpu:register_copies
"""


def _plug_ins():
    """Return a folder with the metadata by which vLLM finds the stand-in for a GPU."""
    (described := HOME / "plug-ins/kvtier_tests-0.dist-info").mkdir(parents=True, exist_ok=True)
    for name, text in ("METADATA", "Name: kvtier-tests\nVersion: 0\n"), ("entry_points.txt", _ENTRY_POINTS):
        if not (described / name).exists() or (described / name).read_text() != text:
            (described / name).write_text(text)
    return described.parent


if __name__ == "__main__":
    os.environ.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would skip the platform plug-ins
    _ENVIRONMENT.main(
        {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_CACHE_ROOT": str(HOME / "cache"),
            "VLLM_CONFIG_ROOT": str(HOME / "cache"),
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off for want of a driver
        },
        [_plug_ins()],
    )
