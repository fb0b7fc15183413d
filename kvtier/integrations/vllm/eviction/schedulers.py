"""The classes for vLLM's `--scheduler-cls`, which is the only way into its block pool."""

import copy
from typing import Any, ClassVar

from vllm.config import VllmConfig
from vllm.logger import init_logger

from kvtier import KVTierError
from kvtier.integrations.vllm.eviction.gpu_pool import PoolEviction
from kvtier.integrations.vllm.eviction.internals import require

_SPECS_WITH_RAM = "CPUOffloadingSpec", "TieringOffloadingSpec"

_log = init_logger("vllm.kvtier")  # under vLLM's name, so that it goes to vLLM's log


class _PolicyScheduler:
    """Calling this class returns the scheduler that vLLM would have made, with a policy in charge of its block pool."""

    policy: ClassVar[str]

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
        if vllm_config.diffusion_config is not None:
            raise KVTierError(
                f"A diffusion model needs vLLM's own scheduler. Leave out --scheduler-cls {cls.__name__}."
            )
        _order_the_ram_tier(vllm_config.kv_transfer_config, cls.policy)
        default = copy.copy(vllm_config.scheduler_config)
        default.scheduler_cls = None
        scheduler = default.get_scheduler_cls()(vllm_config, *args, **kwargs)
        require(scheduler, "kv_cache_manager")
        if vllm_config.cache_config.enable_prefix_caching:
            scheduler.kvtier_eviction = PoolEviction(scheduler.kv_cache_manager, cls.policy)
            _log.info("kvtier's %s policy orders the block pool of %s.", cls.policy, type(scheduler).__name__)
        else:
            _log.warning("Prefix caching is off, so kvtier's %s policy has nothing to order.", cls.policy)
        return scheduler


def _order_the_ram_tier(transfer: Any, policy: str) -> None:
    """Give the policy to the RAM tier of vLLM's offloading too, unless that has been given one."""
    if transfer is None or transfer.kv_connector != "OffloadingConnector":
        return
    extra = transfer.kv_connector_extra_config
    if extra.get("spec_name", _SPECS_WITH_RAM[0]) in _SPECS_WITH_RAM and "eviction_policy" not in extra:
        extra.update(
            eviction_policy=f"{policy.title()}CachePolicy", cache_policy_module_path="kvtier.integrations.vllm"
        )


class AutoScheduler(_PolicyScheduler):
    """vLLM's scheduler, with the `auto` policy in its block pool."""

    policy = "auto"


class ArcScheduler(_PolicyScheduler):
    """vLLM's scheduler, with the `arc` policy in its block pool."""

    policy = "arc"


class LearnedScheduler(_PolicyScheduler):
    """vLLM's scheduler, with the `learned` policy in its block pool."""

    policy = "learned"
