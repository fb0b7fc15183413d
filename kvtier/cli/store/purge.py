"""`kvtier store purge`: opens the store as one more cache process, and purges in the same way as any other."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import click

from kvtier.api.block_cache import namespace_digest
from kvtier.cli.common.options import echo_result, json_option
from kvtier.cli.store.names import GivenNames, Resolved, resolve
from kvtier.cli.store.options import (
    key_errors_name_the_option,
    key_file_option,
    no_blank_variable,
    ssd_settings,
    variables,
)
from kvtier.engine.block_headers import HeaderFormat
from kvtier.engine.core import Engine
from kvtier.errors import KVTierError
from kvtier.keys import KEY_BYTES, Chain, block_keys, tenant_digest
from kvtier.policy.purge.coverage import covered_by
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import EVERYTHING, Kind, Target, TargetIndex
from kvtier.settings import HostSettings, Settings, SharedSettings, SsdSettings
from kvtier.settings.url import parse_url
from kvtier.tiers import secret
from kvtier.tiers.host_pool.file import existing_capacity
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.format.superblock import ENCRYPTED

if TYPE_CHECKING:
    from kvtier.tiers.shared.tier import SharedTier


class _PurgeCounts(NamedTuple):
    """How much a purge covered."""

    store_blocks: int
    pool_blocks: int
    server_keys: int


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--settings", "file", metavar="FILE", help="In place of PATH: purge this file's pool, store and shared tier."
)
@click.option("--model", "models", metavar="NAME", multiple=True, help="On all ranks, as `store inspect` names it.")
@click.option("--revision", "revisions", metavar="NAME", multiple=True, help="Only this revision of --model.")
@click.option("--adapter", "adapters", metavar="NAME", multiple=True, help="Its blocks, in every model or in --model.")
@click.option("--tenant", "tenants", metavar="NAME", multiple=True, help="Its blocks, in every namespace.")
@click.option("--namespace", "namespaces", metavar="NAME", multiple=True, help="As a BlockCache names it.")
@click.option("--namespace-id", "ids", metavar="HEX", multiple=True, help="Any namespace, as `store inspect` lists it.")
@click.option(
    "--prefix", "prefixes", metavar="HEX", multiple=True, help="Only the chains of --namespace with this first key."
)
@click.option("--prefix-tenant", metavar="NAME", help="The tenant that those chains were put for.")
@click.option(
    "--note-bytes", type=click.IntRange(0), metavar="N", help="Their BlockCache's note_bytes, if it has such."
)
@click.option("--everything", is_flag=True, help="All blocks, of every tenant and namespace.")
@click.option(
    "--erase",
    type=click.Choice(["deallocate", "overwrite"], case_sensitive=False),
    default="deallocate",
    envvar=variables("erase"),
    callback=no_blank_variable,
    help="How the bytes go, as with ssd.erase.  [default: KVTIER_SSD__ERASE, else deallocate]",
)
@key_file_option
@json_option
def purge(
    paths: Sequence[str],
    file: str | None,
    models: Sequence[str],
    revisions: Sequence[str],
    adapters: Sequence[str],
    tenants: Sequence[str],
    namespaces: Sequence[str],
    ids: Sequence[str],
    prefixes: Sequence[str],
    prefix_tenant: str | None,
    note_bytes: int | None,
    everything: bool,
    erase: str,
    key_file: str | None,
    as_json: bool,
) -> None:
    """Remove blocks from the store at PATH, and from the RAM of every process that has it open. Name all of its drives.

    Once this succeeds they are never served again, and their bytes are erased. An option may be given many times.
    If a model, revision, adapter or namespace is not known, it purges nothing, and exits with 1.
    """
    if bool(paths) == (file is not None):
        raise click.UsageError("Give the store's PATH, or --settings.")
    if revisions and len(models) != 1:
        raise click.UsageError("--revision needs one --model.")
    if bool(models or adapters) + bool(tenants) + bool(namespaces or ids) + everything != 1:
        advice = " The tenant of a prefix is --prefix-tenant." if prefixes and tenants else ""
        raise click.UsageError(
            f"Give exactly one of --model (or --adapter), --tenant, --namespace (or its id) and --everything.{advice}"
        )
    names = GivenNames(models, revisions, adapters, namespaces)
    spaces = [*map(namespace_digest, namespaces), *(_from_hex(text, "--namespace-id", KEY_BYTES) for text in ids)]
    targets, chains = list[Target](), list[Chain]()
    if prefixes:
        if len(namespaces) != 1 or ids:
            raise click.UsageError("--prefix needs one --namespace, by the name that its BlockCache has.")
        owner = tenant_digest(prefix_tenant)
        scope = spaces[0] if note_bytes is None else HeaderFormat(note_bytes, spaces[0]).scope
        keys = block_keys(scope, owner, [_from_hex(text, "--prefix") for text in prefixes])
        chains = [Chain(keys, spaces[0], owner, linked=False)]
    elif prefix_tenant is not None or note_bytes is not None:
        raise click.UsageError(
            f"--{'note-bytes' if prefix_tenant is None else 'prefix-tenant'} only goes with --prefix."
        )
    else:
        targets += [Target(Kind.TENANT, tenant_digest(tenant)) for tenant in tenants]
        targets += [Target(Kind.NAMESPACE, space) for space in spaces] + [EVERYTHING] * everything

    if not paths:
        source = click.get_current_context().get_parameter_source
        if click.core.ParameterSource.COMMANDLINE in (source("erase"), source("key_file")):
            raise click.UsageError("With --settings, --erase and --key-file come from the file.")
        _purge_fleet(Settings.from_file(str(file)), names, targets, chains, as_json)
    else:
        _purge_store(ssd_settings(paths, erase=erase, key_file=key_file), names, targets, chains, as_json)


def _purge_store(
    ssd: SsdSettings, names: GivenNames, targets: list[Target], chains: list[Chain], as_json: bool
) -> None:
    """Purge the store that PATH names."""
    for path in ssd.paths:
        with survey.opened(path) as (layout, _, _):
            if secret.is_given(ssd) and not layout.features & ENCRYPTED:
                raise KVTierError(
                    f"The store at {path} is not encrypted, but a key was given. Nothing was purged. "
                    "Leave out --key-file, and unset KVTIER_SSD_KEY and KVTIER_SSD__KEY_FILE."
                )
    with key_errors_name_the_option():
        named = resolve(names, ssd, None, None)
        blocks = asyncio.run(_purge(ssd, None, targets + named.targets, chains)).store_blocks
    if blocks:
        text = f"Purged and erased {blocks} of the blocks at {_where(ssd)}. No process serves them again."
    else:
        advice = "" if EVERYTHING in targets or named.targets else " If you expected some, check the spelling."
        text = f"No block at {_where(ssd)} matched. Any that were only in a process's RAM are purged.{advice}"
    _report(as_json, {"path": _where(ssd), "purged_blocks": blocks, "erase": ssd.erase}, text, named)


def _purge_fleet(
    settings: Settings, names: GivenNames, targets: list[Target], chains: list[Chain], as_json: bool
) -> None:
    """Purge the store and the shared tier that a settings file names."""
    ssd, shared, pool = settings.ssd, settings.shared, _existing_pool(settings.host)
    if ssd is None and shared is None and pool is None:
        raise KVTierError(
            "The settings name no store and no shared tier, and no pool of RAM that exists, so nothing can be purged "
            "from outside."
        )
    if ssd is not None:
        ssd = ssd.model_copy(update={"capacity": None, "required": True})  # so that no store is made
        if not ssd.paths[1:]:
            with survey.opened(ssd.paths[0]):  # its error is plainer than the engine's
                pass
    named = resolve(names, ssd, shared, pool)
    blocks, pool_blocks, keys = asyncio.run(_purge(ssd, shared, targets + named.targets, chains, pool))
    servers = shared and str(parse_url(shared.url.get_secret_value()))
    local = {"path": ssd and _where(ssd), "purged_blocks": blocks, "erase": ssd and ssd.erase}
    lines = [f"Purged and erased {blocks} of the blocks at {_where(ssd)}."] if ssd else []
    if pool is not None:
        lines.append(f"Purged {pool_blocks} of the blocks in the pool at {pool.path}.")
    if shared is None and not (blocks or pool_blocks or named.targets or EVERYTHING in targets):
        lines.append("If you expected some, check the spelling.")
    if shared is not None:
        advice = "" if keys or named.targets else " If you expected some, check the spelling, and shared.prefix."
        lines.append(f"Deleted {keys} keys at {servers}. Other nodes drop their copies as they hear of it.{advice}")
    result = local | {"shared": servers, "deleted_keys": keys} | ({"purged_pool_blocks": pool_blocks} if pool else {})
    _report(as_json, result, "\n".join(lines), named)


async def _purge(
    ssd: SsdSettings | None,
    shared: SharedSettings | None,
    targets: list[Target],
    chains: list[Chain],
    pool: HostSettings | None = None,
) -> _PurgeCounts:
    # `Settings(...)` would read the environment. On a serving host, this command would then allocate that server's
    # RAM tiers and write to its trace.
    engine = Engine(Settings.model_construct(host=pool, ssd=ssd, shared=shared))
    await engine.open()
    try:
        targets = targets + [target for chain in chains for target in await engine.targets_of(chain, 0)]
        tiers, index = {tier.name: tier for tier in engine.tiers}, TargetIndex.of(targets)
        lineage = Lineage(engine.tiers.indexes())
        blocks = {tier.name: len(covered_by(tier.blocks, index, lineage)) for tier in engine.tiers.roles.local}
        await engine.purge(targets, None)
        keys = cast("SharedTier", tiers["shared"]).eraser.erased_keys if shared else 0
        return _PurgeCounts(blocks.get("ssd", 0), blocks.get("host", 0), keys)
    finally:
        await engine.close()


def _existing_pool(host: HostSettings | None) -> HostSettings | None:
    """Return settings that open the pool as it is."""
    capacity_bytes = existing_capacity(host.path) if host and host.path else None
    return host.model_copy(update={"capacity": capacity_bytes}) if host and capacity_bytes else None


def _report(as_json: bool, result: dict[str, Any], text: str, named: Resolved) -> None:
    echo_result(as_json, result | {"warnings": named.warnings} if named.targets else result, text)
    for warning in named.warnings:
        click.echo(f"Warning: {warning}", err=True)


def _where(ssd: SsdSettings) -> str:
    return ", ".join(map(str, ssd.paths))


def _from_hex(text: str, option: str, size_bytes: int | None = None) -> bytes:
    try:
        found = bytes.fromhex(text)
    except ValueError:
        found = b""
    if not found or size_bytes not in (None, len(found)):
        digits = f"{2 * size_bytes} hex digits, as `kvtier store inspect` lists it" if size_bytes else "a key in hex"
        raise click.BadParameter(f"it must be {digits}.", param_hint=option)
    return found
