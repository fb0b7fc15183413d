"""Engines with kvtier under their offloading, configured as `kvtier vllm-flags` does it."""

import json

from kvtier.integrations.vllm.config import transfer_config
from tests.system.vllm.engine import core_of, running


def settings_file(folder, **settings):
    ssd = {"path": str(folder / "store"), "capacity": "256MiB"} | (settings.get("ssd") or {})
    whole = {"host": {"capacity": "32MiB"}} | settings | {"ssd": settings.get("ssd", ssd) and ssd}
    (path := folder / "kvtier.json").write_text(json.dumps(whole))
    return path


def with_kvtier(model, folder, settings=None, **options):
    return running(model, kv_transfer_config=transfer_config(settings_file(folder, **settings or {})), **options)


def tier_of(llm):
    return core_of(llm).scheduler.connector.tier


def stats(engine):
    return engine.call(lambda llm: tier_of(llm).store.cache.stats())


def forget(engine):
    """Empty the GPU's prefix cache and vLLM's RAM tier, and leave kvtier as it is."""

    def reset(llm):
        assert llm.reset_prefix_cache()
        core_of(llm).scheduler.connector.connector_scheduler.reset_cache()

    engine.call(reset)
