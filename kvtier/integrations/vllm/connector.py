"""vLLM's offloading connector, made to tell the tier what vLLM does not: salts, adapters, resets and new weights."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload.base import LookupResult

from kvtier import KVTierError
from kvtier.integrations.vllm.config import stays_on_one_host
from kvtier.integrations.vllm.metrics import serve_metrics
from kvtier.integrations.vllm.padding import RowPadding, row_padding
from kvtier.integrations.vllm.tier import STARTING, EngineConfig, KVTier

# The calls to all workers that vLLM itself makes, and that leave the weights alone. Any other may change them.
_HARMLESS_CALLS = """checkpoint_prepare checkpoint_restore compute_weight_checksums flush_aux_output
    get_model_inspection has_incomplete_weight_update init_weight_transfer_engine notify_kv_cache_ready
    release_late_interaction_query_cache shutdown_weight_transfer_engine synchronize_device update_max_model_len"""

log = logging.getLogger("kvtier")


class OffloadingConnector(offloading_connector.OffloadingConnector):  # type: ignore[misc]
    """The connector over a `KVTier`. vLLM selects it by `kv_connector_module_path`.

    It must keep its parent's name. With a connector of any other name, vLLM's chat API lets a client send token ids in
    place of its messages, and so bypass the chat template.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        _check_one_host(vllm_config.parallel_config)
        starting = STARTING.set(EngineConfig(vllm_config, kv_cache_config))
        try:
            super().__init__(vllm_config, role, kv_cache_config)
        finally:
            STARTING.reset(starting)
        self.has_new_weights = False
        """Whether the weights may have changed since the prefix cache was last reset."""
        media = vllm_config.model_config.multimodal_config
        # With neither cache, vLLM names a medium after its request, and not its contents.
        self._hashes_media = vllm_config.cache_config.enable_prefix_caching or not media or media.mm_processor_cache_gb
        if self.connector_scheduler is not None:
            self._manager = self.connector_scheduler.manager
            tiers = [tier for tier in getattr(self._manager, "secondary_tiers", ()) if isinstance(tier, KVTier)]
            if len(tiers) != 1:
                raise KVTierError(
                    "kvtier's connector needs one tier of the type KVTier. `kvtier vllm-flags` prints it."
                )
            (self.tier,) = tiers

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *arguments: Any, **options: Any) -> Any:
        """vLLM calls this in each API server."""
        serve_metrics(vllm_config.instance_id)
        return super().build_prom_metrics(vllm_config, *arguments, **options)

    def get_handshake_metadata(self) -> RowPadding | None:
        """Run in each worker. Of a `MultiConnector`'s children only one may answer, and the others need to."""
        if self._vllm_config.kv_transfer_config.kv_connector != type(self).__name__:
            return None
        return row_padding(self.connector_worker.worker._endpoint)  # noqa: SLF001

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Any]) -> None:
        workers = [own.by_group for own in metadata.values() if isinstance(own, RowPadding)]
        for group, *ranges in zip(self.tier.groups, *workers, strict=True):
            self.tier.store.padding[group] = sorted(set().union(*ranges))

    def on_new_request(self, request: Any) -> None:
        if request.lora_request and request.lora_request.load_inplace:
            self.note_adapter(request.lora_request, replaces=False)  # the workers load it only when the request runs
        is_identified = bool(self._hashes_media or not request.mm_features)
        self.tier.announce(request, self._cached_chunks(request), is_identified=is_identified)
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        may_hit = request.num_tokens - num_computed_tokens > self.tier.hash_tokens
        if may_hit and not request.skip_reading_external_kv and self.tier.is_looking_up(request.request_id):
            return None, False
        matched: tuple[int | None, bool] = super().get_num_new_matched_tokens(request, num_computed_tokens)
        return matched

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        if not scheduler_output.total_num_scheduled_tokens:
            self.tier.wait_briefly()
        return metadata

    def reset_cache(self) -> bool | None:
        """The weights may be new, and have no name. Other servers may still have the old ones, so nothing is purged."""
        done: bool | None = super().reset_cache()
        self.tier.forget_weights()
        return done

    def note_adapter(self, lora: Any, *, replaces: bool) -> None:
        """Learn that the workers are about to load an adapter. vLLM's hashes do not show a change of its files."""
        if self.tier.adapters.of(lora, replaces=replaces).reload():
            super().reset_cache()

    def _cached_chunks(self, request: Any) -> int:
        """Return how many leading chunks of the first full-attention group the GPU or the RAM tier has."""
        group, pool = self.tier.store.first_group, self._kv_cache_manager and self._kv_cache_manager.block_pool
        if group.span is not None:
            return 0

        def is_absent(chunk: int) -> bool:
            block_hash = request.block_hashes[(chunk + 1) * group.stride - 1]
            in_ram = self._manager.primary_tier.lookup(block_hash + group.tag, None) is not LookupResult.MISS
            return not (in_ram or (pool and pool.get_cached_block(block_hash, [int.from_bytes(group.tag)])))

        return bisect_left(range(len(request.block_hashes) // group.stride), True, key=is_absent)


def _check_one_host(parallel: Any) -> None:
    """The tier reads all ranks' rows from the shared memory of the scheduler's host."""
    executor = parallel.distributed_executor_backend
    if parallel.nnodes_within_dp > 1:
        raise KVTierError(f"kvtier cannot serve an engine that spans {parallel.nnodes_within_dp} hosts (--nnodes).")
    if not stays_on_one_host(executor, has_ranks=parallel.world_size > 1):
        raise KVTierError(
            f"kvtier cannot serve an engine with the executor {executor!r}, whose ranks may span hosts. "
            "Pass --distributed-executor-backend mp."
        )


def _connectors(core: Any) -> Iterator[OffloadingConnector]:
    """Yield an engine's connector of ours, which may be one of a `MultiConnector`'s."""
    connector = getattr(getattr(core, "scheduler", None), "connector", None)
    yield from (own for own in getattr(connector, "_connectors", [connector]) if isinstance(own, OffloadingConnector))


def _watch_engines() -> None:
    """Wrap the engine's calls by which weights and adapters change. vLLM tells no connector of them.

    Without this, an update that is followed by no reset of the connector would store the new weights' KV as the old
    ones', for every other server to hit.
    """
    call_workers, add_lora, reset = EngineCore.collective_rpc, EngineCore.add_lora, EngineCore.reset_prefix_cache
    harmless = _HARMLESS_CALLS.split()

    @wraps(call_workers)
    def collective_rpc(core: Any, method: Any, *arguments: Any, **options: Any) -> Any:
        for connector in () if method in harmless else _connectors(core):
            if not connector.has_new_weights:
                log.warning(
                    "%.80r may change the weights, so from now on this server hits only what it stores.", method
                )
            connector.has_new_weights = True
            connector.reset_cache()
        return call_workers(core, method, *arguments, **options)

    @wraps(add_lora)
    def add_adapter(core: Any, lora_request: Any) -> Any:
        for connector in _connectors(core):
            connector.note_adapter(lora_request, replaces=lora_request.load_inplace)
        return add_lora(core, lora_request)

    @wraps(reset)
    def reset_prefix_cache(core: Any, reset_running_requests: bool = False, reset_connector: bool = False) -> Any:
        # Requests that ran across an update have stored KV of the old weights since then.
        updated = [connector for connector in _connectors(core) if connector.has_new_weights]
        if done := reset(core, reset_running_requests, reset_connector or bool(updated)):
            for connector in updated:
                connector.has_new_weights = False
        return done

    EngineCore.collective_rpc, EngineCore.add_lora = collective_rpc, add_adapter
    EngineCore.reset_prefix_cache = reset_prefix_cache


_watch_engines()
