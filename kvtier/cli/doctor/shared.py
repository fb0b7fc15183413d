"""`kvtier doctor`'s checks of the shared tier. They only read from the servers, and never show a password."""

import asyncio
from typing import Any

from kvtier.cli.doctor.check import Diagnosis
from kvtier.errors import KVTierError
from kvtier.runtime import clock
from kvtier.settings import Settings
from kvtier.settings.units import format_duration, format_size
from kvtier.tiers.shared import require_client
from kvtier.tiers.shared.format import KeyNames
from kvtier.tiers.shared.valkey.replies import Refusal, Unavailable

_MIN_TIMEOUT_S = 3.0


def check_shared(settings: Settings) -> list[Diagnosis]:
    try:
        require_client()
        return asyncio.run(_check_servers(settings))
    except KVTierError as error:
        return [Diagnosis("shared", "fail", str(error))]


async def _check_servers(settings: Settings) -> list[Diagnosis]:
    from kvtier.tiers.shared.purge.log import check_header
    from kvtier.tiers.shared.tier import credentials
    from kvtier.tiers.shared.valkey.client import ValkeyClient

    assert settings.shared is not None
    (address, secret), log = credentials(settings), KeyNames(settings.shared.prefix).log
    timeout_s, why = max(settings.shared.timeout, _MIN_TIMEOUT_S), ""
    for seed in address.seeds:
        client = None
        try:
            async with asyncio.timeout(timeout_s):
                client = await ValkeyClient.connect(address, seed, timeout_s)
                infos, began_s = await client.info(), clock.now_s()
                (first,) = await client.run([("LRANGE", log, 0, 0)])
        except (Unavailable, TimeoutError) as error:
            why = str(error) or "it does not answer"
            continue
        finally:
            ended_s = clock.now_s()
            if client is not None:
                await client.close()
        if isinstance(first, Refusal):
            return [Diagnosis("shared", "fail", f"{address} cannot be used: {first.cause}.", first.advice)]
        if first:
            check_header(first[0], secret, f"{log.decode()} on {address}")
        kind = f"a cluster of {len(infos)} primaries" if client.is_cluster else "one server"
        found = f"{address} is {kind}, and answers in {format_duration(ended_s - began_s)}."
        if client.cluster is not None and (down := client.cluster.down):
            found += f" Its blocks on {', '.join(down)} are misses, because {Refusal.DOWN.cause}."
            return [Diagnosis("shared", "warn", found, Refusal.DOWN.advice)]
        found += " Blocks are encrypted." * bool(secret)
        return [Diagnosis("shared", "ok", found), *_eviction(infos), *_persistence(infos)]
    fix = "Check shared.url, and whether the server wants TLS (valkeys://) or a client's certificate."
    return [Diagnosis("shared", "warn", f"{address} cannot be reached: {why}. A cache opens, and keeps trying.", fix)]


def _persistence(primaries: list[dict[str, Any]]) -> list[Diagnosis]:
    if all(info.get("aof_enabled", 1) for info in primaries):
        return []
    found = "A server loses its purge log when it restarts. Nodes that may have missed a purge then drop their blocks."
    return [Diagnosis("purge log", "warn", found, "Set appendonly to yes on each server.")]


def _eviction(primaries: list[dict[str, Any]]) -> list[Diagnosis]:
    if not all(primaries):
        return []
    fix = "Set maxmemory on each server, and maxmemory-policy to volatile-lru."
    if not all(memory.get("maxmemory") for memory in primaries):
        found = "A server has no maxmemory, so it grows until its machine is out of RAM."
        return [Diagnosis("eviction", "warn", found, fix)]
    policies = sorted({str(memory.get("maxmemory_policy")) for memory in primaries})
    size_bytes = sum(memory["maxmemory"] for memory in primaries)
    found = f"The shared tier holds {format_size(size_bytes)}, under {' and '.join(policies)}."
    if "noeviction" in policies:
        return [Diagnosis("eviction", "warn", f"{found} Once it is full, it takes no new block.", fix)]
    if not all(policy.startswith("volatile") for policy in policies):
        return [Diagnosis("eviction", "warn", f"{found} That may evict the purge log, and every block with it.", fix)]
    return [Diagnosis("eviction", "ok", found)]
