"""Caches that stand for the nodes of a fleet."""

from tests.support.blocks import MIB, open_cache, put, tier, until


def node(server, store=None, *, host=16 * MIB, shared=None, namespace="test", **settings):
    """Its timeout is long, so that a busy machine causes no outage that a test did not ask for."""
    if host:
        settings["host"] = {"capacity": host}
    if store:
        settings["ssd"] = {"path": store, "capacity": 32 * MIB} | settings.get("ssd", {})
    return open_cache(namespace, shared={"url": server.url, "timeout": 20} | (shared or {}), **settings)


async def shared_by(cache, keys, *size, **options):
    assert (await put(cache, keys, *size, **options)).blocks == len(keys)
    assert await cache.flush()


async def publish(server, keys, *size, shared=None, **options):
    """Have a node put these blocks, and go."""
    async with node(server, shared=shared) as cache:
        await shared_by(cache, keys, *size, **options)


async def in_service(cache, wanted=True):
    await until(lambda: tier(cache, "shared")["in_service"] is wanted)
