"""Turning the names that `kvtier store purge` is given into targets, and saying what those may miss."""

import asyncio
import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

from kvtier.api.block_cache import namespace_digest
from kvtier.engine.core import Engine
from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.index.digests import adapter_id, adapter_tag, same_namespace
from kvtier.policy.catalog import Catalog, as_name, printable
from kvtier.policy.purge.coverage import namespace_tags
from kvtier.policy.purge.rules import Kind, Target
from kvtier.settings import HostSettings, Settings, SharedSettings, SsdSettings
from kvtier.tiers.secret import Secret
from kvtier.tiers.shared.valkey.replies import Unavailable
from kvtier.tiers.ssd.admin.holdings import HeldNamespace, Holdings
from kvtier.tiers.ssd.admin.survey import opened, survey
from kvtier.tiers.ssd.format.superblock import FORMAT
from kvtier.tiers.ssd.store import secret

if TYPE_CHECKING:
    from kvtier.tiers.shared.tier import SharedTier

_MAX_LISTED = 5


class GivenNames(NamedTuple):
    """The options of a purge that are names."""

    models: Sequence[str]
    revisions: Sequence[str]
    adapters: Sequence[str]
    namespaces: Sequence[str]


@dataclass
class Resolved:
    """What some names stand for."""

    targets: list[Target] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Each tells of blocks that the names may stand for too, and that the targets do not cover."""


def resolve(
    given: GivenNames, ssd: SsdSettings | None, shared: SharedSettings | None, pool: HostSettings | None
) -> Resolved:
    """Raise if any name is unknown. The caller makes the targets of `namespaces`, which are only checked here."""
    if not any(given):
        return Resolved()
    holdings = Holdings()
    gaps = _look_at_drives(ssd, holdings) if ssd else []
    if shared or pool:
        gaps += asyncio.run(_look_in_tiers(Settings.model_construct(host=pool, ssd=ssd, shared=shared), holdings))
    held = holdings.namespaces()
    unnamed = [own for own in held if not own.entries]
    if given.namespaces:
        # A name is enough to purge a namespace, so it is refused only if it is sure to be wrong.
        for name in () if gaps else given.namespaces:
            _check_namespace(name, held)
        return Resolved()
    nameless = [_nameless(unnamed)] if unnamed else []
    chosen = _of_models(given, held, gaps + nameless) if given.models else held
    warnings = gaps + nameless * bool(given.models)
    if not given.adapters:
        return Resolved([Target(Kind.NAMESPACE, own.id) for own in chosen], warnings)
    if count := sum(own.total.untagged for own in chosen):
        warnings.append(
            f"{count} blocks may be from before kvtier tagged an adapter's blocks, so they stay whichever adapter they "
            "have. To be sure, purge their model."
        )
    found, catalog = Resolved([], warnings), holdings.catalog
    for name in map(as_name, given.adapters):
        adapter = adapter_id(name)
        # The catalog also tells of blocks that are only in some process's RAM, or on another node.
        having = [own for own in chosen if adapter in own.by_adapter or own.id in catalog.with_adapters]
        if not having or not (name in catalog.adapters or any(adapter in own.by_adapter for own in having)):
            what = "adapter of that model" if given.models else "adapter"
            raise _unknown(what, name, catalog.adapters if having else (), warnings)
        found.targets += [Target(Kind.ADAPTER, adapter_tag(own.id, name)) for own in having]
    return found


def _look_at_drives(ssd: SsdSettings, holdings: Holdings) -> list[str]:
    """Add what the drives hold. Return why that may not be all."""
    key, gaps = Secret.find(ssd), list[str]()
    for path in ssd.paths:
        try:
            with opened(path) as (layout, _, _):
                secret.check(layout, key, path)
            found = survey(path, key, holdings)
        except StoreUnavailable as error:
            if not ssd.paths[1:]:
                raise
            gaps.append(f"The names on one drive are not known. {error}")
            continue
        if problem := found["why_no_names"] or (found["read_errors"] and "a part of its index cannot be read"):
            gaps.append(f"Some names at {path} may be missing, because {problem}.")
        if found["format"] < FORMAT and found["in_use"]:
            gaps.append(f"Processes of an older release may be using {path}, and those record no names.")
    return gaps


async def _look_in_tiers(settings: Settings, holdings: Holdings) -> list[str]:
    """Add what the pool and the shared tier hold. They are opened with the store, as they are for the purge."""
    engine = Engine(settings)
    await engine.open()
    try:
        if settings.host is not None:
            await engine.tiers.refresh()
            holdings.add_counts(Catalog(), namespace_tags(engine.tiers.all[0].blocks))
        if settings.shared is None:
            return [] if settings.ssd else ["A pool of RAM keeps no names. Only a store and the shared tier do."]
        server = cast("SharedTier", engine.tiers.all[-1]).catalog
        catalog, is_whole = await server.read()
        holdings.add_counts(catalog, await server.count_blocks())
    except Unavailable as error:
        return [f"The shared tier's names cannot be read, because {error}."]
    finally:
        await engine.close()
    return [] if is_whole else ["The shared tier has dropped its oldest names, which other nodes may have blocks of."]


def _of_models(given: GivenNames, held: Sequence[HeldNamespace], notes: Sequence[str]) -> list[HeldNamespace]:
    models, revisions = (list(map(as_name, names)) for names in (given.models, given.revisions))
    entries = [entry for own in held for entry in own.entries]
    for model in models:
        if model not in (known := {entry.model for entry in entries}):
            raise _unknown("model", model, known, notes)
    entries = [entry for entry in entries if entry.model in models]
    for revision in revisions:
        if revision not in (known := {entry.revision for entry in entries}):
            raise _unknown("revision of that model", revision, known, notes)
    ids = {entry.namespace for entry in entries if not revisions or entry.revision in revisions}
    return [own for own in held if own.id in ids]


def _check_namespace(name: str, held: Sequence[HeldNamespace]) -> None:
    if any(same_namespace(own.id, namespace_digest(name)) for own in held):
        return
    entries = [entry for own in held for entry in own.entries]
    advice = ["It is the name of a model, which takes --model."] * any(own.model == as_name(name) for own in entries)
    raise _unknown("namespace", name, {own.model for own in entries if "model" not in own.fields}, advice)


def _nameless(unnamed: Sequence[HeldNamespace]) -> str:
    ids = ", ".join(own.id.hex() for own in unnamed[:_MAX_LISTED]) + ", ..." * bool(unnamed[_MAX_LISTED:])
    return (
        f"{sum(own.total.blocks for own in unnamed)} blocks have no name, so they stay whichever model they are of. An "
        f"older release stored them, or their name was lost. --namespace-id purges them: {ids}."
    )


def _unknown(what: str, name: str, known: Collection[str], notes: Sequence[str]) -> KVTierError:
    def likeness(other: str) -> tuple[bool, float, str]:
        one, two = name.casefold(), other.casefold()
        return one in two, difflib.SequenceMatcher(None, one, two).ratio(), other

    nearest = ", ".join(f"'{printable(own)}'" for own in sorted(known, key=likeness, reverse=True)[:_MAX_LISTED])
    lines = [f"No {what} is named '{printable(name)}', so nothing was purged.", *[f"Nearest: {nearest}."] * bool(known)]
    return KVTierError("\n".join([" ".join(lines), *notes]))
