"""Finding the blocks and the calls that a purge covers, and taking such blocks out of a tier."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import fill, having
from kvtier.index.block_index import ABSENT, BlockIndex
from kvtier.index.digests import same_as
from kvtier.index.history import MissCause
from kvtier.index.tags import NAMESPACE, scope_of
from kvtier.keys import SIDE_BLOCK, Chain, SideChain
from kvtier.policy.purge.lineage import Lineage, Place
from kvtier.policy.purge.rules import Kind, Target, TargetIndex


def targets_of(chain: Chain, first: int, tiers: Sequence[BlockIndex], discarded: Sequence[Place]) -> list[Target]:
    """Return the targets that cover the chain's key at `first`, and all that follow it in any chain.

    If its keys are independent, they cover each key from `first` on. A key may have been put as part of a chain that
    began elsewhere, so the places at which the tiers hold these keys count too, and those of their `discarded` blocks.
    """
    keys = chain.keys[first:]
    if not chain.linked:
        targets = [Target(Kind.ROOT, key) for key in keys]
    else:
        targets = [Target(Kind.BRANCH, keys[0], chain.keys[0], first) if first else Target(Kind.ROOT, keys[0])]
    roots = {chain.keys[0]} if chain.linked else set(keys)
    elsewhere = [place for place in discarded if place.root not in roots]
    for blocks in tiers:
        slots = having(blocks.state, blocks.table.find_all(keys))
        elsewhere += [Place.of(blocks, slot) for slot in slots if blocks.tags.root_at(slot) not in roots]
    for key, _, root, depth in sorted(elsewhere, key=attrgetter("depth")):
        if root not in roots:
            roots.add(root)
            targets.append(Target(Kind.BRANCH, key, root, depth) if first and depth else Target(Kind.ROOT, root))
    # A side block that was put before its parent, and without its prefix, has its batch's first key as its root.
    for blocks in (blocks for blocks in tiers if blocks.sides is not None):
        under = blocks.tree.descendants(filter(None, blocks.table.find_all(keys)), bool)
        strays = {blocks.tags.root_at(slot) for slot in under if blocks.tags.depth[slot] & SIDE_BLOCK} - roots
        targets += [Target(Kind.ROOT, root) for root in sorted(strays)]
        roots |= strays
    return targets


def present(blocks: BlockIndex, among: list[int] | NDArray[np.intp] | slice = slice(None)) -> NDArray[np.bool_]:
    """Tell which slots are stored or pending, and have not been disowned."""
    scopes, states = np.frombuffer(blocks.tags.scope, np.uint32), np.frombuffer(blocks.state, np.uint8)
    found: NDArray[np.bool_] = (scopes[among] != 0) & (states[among] != ABSENT)
    return found


def only_present(blocks: BlockIndex, slots: list[int]) -> list[int]:
    return list(compress(slots, present(blocks, slots).tolist()))


def namespace_tags(blocks: BlockIndex) -> Counter[bytes]:
    """Return how many of a tier's blocks have each namespace tag."""
    counts, found = np.bincount(np.frombuffer(blocks.tags.scope, np.uint32)[present(blocks)]), Counter[bytes]()
    for number in np.flatnonzero(counts).tolist():
        found[blocks.tags.scopes.by_number[number][NAMESPACE]] += int(counts[number])
    return found


def covered_by(blocks: BlockIndex, targets: TargetIndex, lineage: Lineage) -> list[int]:
    """Return the stored and pending slots that a purge covers."""
    slots: list[int] = _named(blocks, targets).tolist()
    for _, on_branch in _on_branches(blocks, targets.branches, lineage):
        slots += on_branch
    return list(dict.fromkeys(slots)) if targets.branches else slots


def covers_call(targets: TargetIndex, chain: Chain, tiers: Sequence[BlockIndex], lineage: Lineage) -> bool:
    """Whether a call on this chain may be moving a block that a purge covers."""
    scope, firsts = scope_of(chain), chain.keys[:1] if chain.linked else chain.keys
    if any(targets.covering(scope, key) for key in firsts):
        return True
    if any(chain.keys[branch.depth : branch.depth + 1] == [branch.digest] for branch in targets.branches):
        return True
    if isinstance(chain, SideChain):
        for key, parent, root, depth in zip(chain.keys, chain.parents, chain.roots, chain.depths, strict=True):
            if targets.covering(scope, root) or any(
                branch.root == root and lineage.is_on(branch, key, parent, depth) for branch in targets.branches
            ):
                return True
    if chain.gap:  # the blocks in the gap are unknown, so the chain may be on any branch that begins there
        root, depth = chain.gap
        own = [branch for branch in targets.branches if branch.root == root]
        if targets.covering(scope, root) or any(branch.depth < depth or branch.digest in chain.keys for branch in own):
            return True
    # A caller may begin in the middle of a chain, and a get may name no tenant.
    for blocks in tiers:
        tags = blocks.tags
        for slot in having(blocks.state, blocks.table.find_all([*firsts, *chain.keys[-1:]])):
            place = blocks.table.key(slot), blocks.parent_key(slot), tags.depth[slot]
            root = tags.root_at(slot)
            if targets.covering(tags.scope_at(slot), root) or any(
                branch.root == root and lineage.is_on(branch, *place) for branch in targets.branches
            ):
                return True
    return False


def born_before(blocks: BlockIndex, times_ns: Mapping[Target, int], lineage: Lineage) -> set[Target]:
    """Return the targets that cover some block which is older than their time."""
    index, tags = TargetIndex(times_ns), blocks.tags
    oldest: dict[tuple[bytes, bytes], int] = {}
    for slot in _named(blocks, index).tolist():
        place = tags.scope_at(slot), tags.root_at(slot)
        oldest[place] = min(tags.born_ns[slot], oldest.get(place, tags.born_ns[slot]))
    found: set[Target] = set()
    for (scope, root), born_ns in oldest.items():
        found.update(target for target in index.covering(scope, root) if born_ns < times_ns[target])
    for branch, slots in _on_branches(blocks, index.branches, lineage):
        if any(tags.born_ns[slot] < times_ns[branch] for slot in slots):
            found.add(branch)
    return found


def evict(blocks: BlockIndex, slots: Sequence[int], cause: MissCause) -> None:
    """See that no key leads to these blocks of a tier that does not keep evicted ones."""
    in_use = [slot for slot in slots if blocks.pinned(slot)]
    blocks.drop([slot for slot in slots if not blocks.pinned(slot)], cause)
    disown(blocks, in_use, cause)


def disown(blocks: BlockIndex, slots: Sequence[int], cause: MissCause) -> None:
    """Remove blocks that are pinned. They lose their keys now, and are the first to be evicted once they are free."""
    blocks.history.note(blocks.table.fingerprints(slots), cause)
    blocks.hide(slots)
    if blocks.quotas is not None:
        blocks.quotas.count(having(blocks.live, slots), -1)
    fill(blocks.tags.scope, slots, 0)
    blocks.finish(slots)


def _named(blocks: BlockIndex, targets: TargetIndex) -> NDArray[np.intp]:
    """Return the slots that the targets cover by their namespace, tenant or root. It takes one pass over a column."""
    if targets.everything:
        return np.flatnonzero(present(blocks))
    tags, found = blocks.tags, [np.empty(0, np.intp)]
    namespaces, tenants = tags.scopes.digests()
    named = targets.highest_each(Kind.NAMESPACE, namespaces) | targets.highest_each(Kind.TENANT, tenants)
    if named.any():
        found.append(
            np.flatnonzero(np.isin(np.frombuffer(tags.scope, np.uint32), np.flatnonzero(named).astype(np.uint32)))
        )
    if targets.heads(Kind.ROOT).size:
        found.append(np.flatnonzero(targets.highest_each(Kind.ROOT, tags.roots())))
    slots = np.unique(np.concatenate(found))
    return slots[present(blocks, slots)]


def _on_branches(
    blocks: BlockIndex, branches: Collection[Target], lineage: Lineage
) -> Iterator[tuple[Target, list[int]]]:
    """Yield for each branch its first block, those that lack their parent here and may be on it, and all under them."""
    if not branches:
        return
    tags, there = blocks.tags, present(blocks)
    depths = np.frombuffer(tags.depth, np.uint32).copy()
    orphans = np.flatnonzero(there & (depths > 0) & ~there[np.frombuffer(blocks.tree.parent, np.uint32)])
    roots, depths = tags.roots()[orphans], depths[orphans]
    for branch in branches:
        tops = [
            slot
            for slot in orphans[(depths > branch.depth) & same_as(roots, branch.root)].tolist()
            if lineage.is_on(branch, blocks.table.key(slot), blocks.parent_key(slot), tags.depth[slot])
        ]
        if first := blocks.table.find(branch.digest):
            tops.append(first)
        yield branch, [slot for slot in tops + blocks.tree.descendants(tops, bool) if there[slot]]
