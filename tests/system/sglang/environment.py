"""Runs Python with SGLang, and no network but loopback: `python -m tests.system.sglang.environment ARGS`."""

from tests.system.engine_environment import EngineEnvironment

OLDER = "0.5.23"
_ENVIRONMENT = EngineEnvironment("sglang", OLDER)
HOME = _ENVIRONMENT.home

if __name__ == "__main__":
    _ENVIRONMENT.main(
        {
            "SGLANG_HOST_IP": "127.0.0.1",
            "TORCH_EXTENSIONS_DIR": str(HOME / "extensions"),
            "SGLANG_CACHE_DIR": str(HOME / "cache"),
        }
    )
