"""Which checkpoints a tier takes and keeps. `hits` says what a checkpoint is, and `index.sides` how blocks leave.

A state can be as large as the rows of thousands of tokens. Hits come at the end of a conversation and where prompts
branch, so those checkpoints are *kept*. The others are *spare*: they get only room that nothing else needs.

When a checkpoint is put, the older ones of its chain become spare, except

- those up to the chain's last fork, which other prompts share, and
- the latest at which a prompt or a hit ended, if the new one is an answer's, or if no get has used it and so it may be.
  A chat template may rewrite an answer, and then the next turn goes on from the end of the prompt.

An answer that was rewritten makes no fork, and its own checkpoint becomes spare.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import reduce
from itertools import accumulate, tee
from operator import or_

from kvtier.columns import having
from kvtier.index.block_index import ABSENT, BlockIndex, fitting
from kvtier.index.sides import ANSWER, END, FORK, OLDEST, SPARE, USED
from kvtier.index.tags import scope_of
from kvtier.keys import SIDE_BLOCK, Key, SideChain
from kvtier.limits import MAX_KEYS
from kvtier.policy.hits import SideKeys, needed
from kvtier.policy.tiering import T, TierRun, shortened

_PAGE_KEYS = 32  # a walk looks keys up so many at a time, since a long prefix is hashed only as far as it is read


class Occasion(Enum):
    """Where in its conversation a checkpoint is put."""

    PROMPT_END = auto()
    ANSWER = auto()
    BRANCH = auto()
    """Where a prompt leaves a chain that was cached."""
    MID_PROMPT = auto()
    """At the end of any other step of a prefill. It serves only a request that is preempted before its next step."""


def occasion_of(
    indexes: Sequence[BlockIndex], keys: Sequence[Key], decode_from: int | None = None, prompt_blocks: int = 0
) -> Occasion:
    """Return the occasion of a checkpoint at the end of a chain, given the hints of its put."""
    for blocks in indexes if keys else ():
        if _unused_answer(blocks, _children(blocks, blocks.table.find(keys[-1]))[1]) is None:
            return Occasion.BRANCH
    if decode_from is not None and decode_from < len(keys):
        return Occasion.ANSWER
    # A hit must leave a token to compute, so a prompt's checkpoint may be a chunk before its end.
    return Occasion.MID_PROMPT if len(keys) < prompt_blocks - 1 else Occasion.PROMPT_END


def kept_at(
    end: int, sides: Sequence[SideKeys], computed_from: int, *, has_states: bool
) -> tuple[list[SideKeys], list[list[int]]]:
    """Return the sides with the spans that are kept at a chain's end, and the positions at which a put stores each.

    A model without states keeps one block more of each window, which allows a hit one chunk before the end too. That
    serves a prompt which differs only in a last message that crosses a chunk's edge. A put has that block only if it
    is not before `computed_from`.
    """
    kept = [side._replace(span=side.span + (not has_states)) for side in sides]
    firsts = [min(computed_from, end - side.span) for side in sides]
    return kept, [needed([end], side.span, max(first, 0)) for side, first in zip(kept, firsts, strict=True)]


def side_blocks(blocks: BlockIndex, slots: Iterable[int]) -> list[int]:
    """Return the side blocks that hang off these blocks."""
    depth = blocks.tags.depth
    children = (child for slot in slots for child in blocks.tree.children(slot))
    return [child for child in children if depth[child] & SIDE_BLOCK] if blocks.sides else []


def last_fork(indexes: Sequence[BlockIndex], keys: Sequence[Key]) -> int:
    """Return the last position at which a chain parts from another in some tier, or is known to have done so, or 0."""
    fork = 0
    for blocks in indexes:
        tree, slots = blocks.tree, blocks.table.find_all(keys)
        for position in range(len(slots) - 1, fork, -1):
            is_marked = blocks.sides is not None and blocks.sides.marks[slots[position - 1]] & FORK
            if is_marked or (
                tree.has_sibling(slot := slots[position]) and _children(blocks, tree.parent[slot], slot)[1]
            ):
                fork = position
                break
    return fork


def side_runs(
    runs: Sequence[TierRun[T]],
    chain: SideChain,
    parents: Sequence[Key],
    sizes: Sequence[int],
    *,
    mid_prompt: bool = False,
) -> tuple[list[TierRun[T]], int]:
    """Return the runs of the tiers that have or take the leading side blocks, and for how many blocks that holds.

    A persistent tier takes a side block only if it has the parent, and so admits it by the same rules. No tier takes
    one whose parent is nowhere, since a purge may have removed that. Spare blocks need spare room. So does a checkpoint
    in mid-prompt, but only in a persistent tier: in memory the next step's will soon take its place.
    """
    count, kept = len(runs[0].slots), []
    has_parent = [[not run.tier.blocks.lacks(parent) for parent in parents[:count]] for run in runs]
    anywhere = list(map(any, zip(*has_parent, strict=True)))
    for run, has in zip(runs, has_parent, strict=True):
        blocks, is_persistent = run.tier.blocks, run.tier.traits.persistent
        takes = [True] * count if run.state != ABSENT else has if is_persistent else anywhere
        if run.state == ABSENT and (chain.spare or (mid_prompt and is_persistent)):
            fit = fitting(list(map(blocks.cost, sizes[:count])), blocks.spare_room_bytes(scope_of(chain)))
            takes = takes[:fit] + [False] * (count - fit)
        count = next((at for at in range(count) if takes[at] != takes[0]), count)
        kept += [run] * takes[0]
    for tier in {run.tier for run in runs} - {run.tier for run in kept} if chain.spare else ():
        if tier.blocks.sides is not None:
            lost = tier.blocks.table.fingerprints(tier.blocks.table.find_all(parents[:count]))
            tier.blocks.sides.share.spares.add(lost, list(map(tier.blocks.cost, sizes[:count])))
    return shortened(kept, count), count


def note_short_hit(indexes: Sequence[BlockIndex], keys: Sequence[Key], hit: int, matched: int) -> None:
    """Learn that a chain's rows reach to `matched`, and its last checkpoint only to `hit`."""
    for blocks in indexes if hit < matched else ():
        if blocks.sides is not None and blocks.live[slot := blocks.table.find(keys[matched - 1])]:
            (last,), (row_bytes,) = blocks.table.fingerprints([slot]), blocks.costs([slot])
            blocks.sides.share.note_short_hit(last, matched - hit, row_bytes)


def note_checkpoint(
    indexes: Sequence[BlockIndex],
    keys: Sequence[Key],
    sides: Sequence[SideKeys],
    occasion: Occasion = Occasion.PROMPT_END,
) -> None:
    """Learn that these sides were put at the end of a chain: keep them, and make the older ones spare.

    Each side is dealt with by itself, so a caller may note them one at a time. The work reaches back only to the
    chain's previous checkpoint.
    """
    sides = [side for side in sides if side.span < MAX_KEYS]  # a hit needs all blocks of the others
    if not (keys and sides):
        return
    walk = _walk_back(indexes, keys, occasion is Occasion.ANSWER)
    for side, earlier in zip(sides, tee(walk, len(sides)), strict=True):
        _note_side(indexes, keys, side, earlier, occasion)
    if occasion is Occasion.BRANCH:
        _mark(indexes, keys[-1], FORK)


def _note_side(
    indexes: Sequence[BlockIndex], keys: Sequence[Key], side: SideKeys, earlier: Iterator[int], occasion: Occasion
) -> None:
    end = len(keys)
    own = side.at(needed([end], side.span))
    oldest, also_kept, spare = own[-1], range(0), list[Key]()
    evidence = own[-1:]  # the blocks whose reuse shows that the conversation has been used again
    has_seen_end, stop = False, end - side.span if _marks(indexes, own[-1]) & OLDEST else 0
    for position in earlier if stop < end - 1 else ():
        if position < stop:
            break
        (key,) = side.at([position])
        evidence += keys[position], key
        marks = _marks(indexes, key)
        if marks & END and not has_seen_end:
            has_seen_end = True
            if occasion is Occasion.ANSWER or not marks & USED:
                oldest, also_kept = key, range(position + 1 - side.span, position + 1)
        if position < end - side.span and position not in also_kept:
            spare.append(key)
        if marks & OLDEST:
            stop = position + 1 - side.span
        if position <= stop:
            break
    is_settled = True
    # A tier keeps its older checkpoint if neither it nor a slower tier has taken the new one.
    has_new = accumulate((bool(blocks.state[blocks.table.find(own[-1])]) for blocks in indexes[::-1]), or_)
    for blocks, is_superseded in zip(indexes[::-1], has_new, strict=True):
        if blocks.sides is None:
            continue
        reused = occasion is Occasion.BRANCH or any(blocks.policy.reused(blocks.table.find_all(evidence)))
        if (older := _kept(blocks, blocks.table.find_all(spare[::-1]))) and is_superseded:
            blocks.demote(older)
        elif older:
            is_settled = False
        blocks.keep(blocks.table.find_all(own), reused=reused)
    _mark(indexes, own[-1], END * (occasion in (Occasion.PROMPT_END, Occasion.BRANCH)), without=USED | OLDEST)
    _mark(indexes, oldest, OLDEST * is_settled)
    if occasion is Occasion.ANSWER and also_kept:
        for key in keys[also_kept.stop :]:
            _mark(indexes, key, ANSWER)


def _walk_back(indexes: Sequence[BlockIndex], keys: Sequence[Key], is_answer: bool) -> Iterator[int]:
    """Yield, falling, the positions before a chain's last one at which some tier has a kept side block.

    The walk ends at the chain's last fork, which it marks. The first position after that fork is always yielded.
    On the way, it makes the checkpoints of rewritten answers spare. A second answer to a prompt rewrites nothing.
    """
    ordered, fork = [(blocks, blocks.sides) for blocks in indexes if blocks.sides], 0
    for stop in range(len(keys), 1, 1 - _PAGE_KEYS):
        page, forks, found = keys[(first := max(stop - _PAGE_KEYS, 0)) : stop], [0], set[int]()
        for blocks, order in ordered:
            slots = blocks.table.find_all(page)
            if blocks.tree.is_bare_path(slots) and not having(order.marks, slots):
                continue
            for position in range(stop - 2, first - 1, -1):
                slot, following = slots[position - first], slots[position - first + 1]
                sides, others = _children(blocks, slot, following)
                rewritten = None if is_answer or order.marks[following] & ANSWER else _unused_answer(blocks, others)
                if order.marks[slot] & FORK or (others and rewritten is None):
                    forks.append(position + 1)
                    break
                if rewritten:
                    blocks.demote(_kept(blocks, rewritten))
                if _kept(blocks, sides):
                    found.add(position)
        if fork := max(forks):
            _mark(indexes, keys[fork - 1], FORK)
        yield from sorted((position for position in found if position > fork), reverse=True)
        if fork:
            break
    if fork < len(keys) - 1:
        yield fork


def _children(blocks: BlockIndex, slot: int, but: int = 0) -> tuple[list[int], list[int]]:
    """Return a block's side blocks, and its other children except `but`. The search ends with the second of those."""
    sides, others = list[int](), list[int]()
    for child in blocks.tree.children(slot):
        if child != but:
            (sides if blocks.tags.depth[child] & SIDE_BLOCK else others).append(child)
        if len(others) > 1:
            break
    return sides, others


def _unused_answer(blocks: BlockIndex, branches: Sequence[int]) -> list[int] | None:
    """If the branches are just one answer that no request has used, return its side blocks."""
    found = list[int]()
    while branches:
        if blocks.sides is None or len(branches) > 1 or not blocks.sides.marks[branches[0]] & ANSWER:
            return None
        sides, branches = _children(blocks, branches[0])
        found += sides
    return None if blocks.sides and any(blocks.sides.marks[slot] & USED for slot in found) else found


def _kept(blocks: BlockIndex, slots: Sequence[int]) -> list[int]:
    """Return those of a tier's side blocks that are live and not spare."""
    order = blocks.sides
    return [slot for slot in having(blocks.live, slots) if not order.marks[slot] & SPARE] if order else []


def _marks(indexes: Sequence[BlockIndex], key: Key) -> int:
    """Return the marks that a block has in any tier. A copy that a get has promoted starts with none."""
    return reduce(or_, (blocks.sides.marks[blocks.table.find(key)] for blocks in indexes if blocks.sides), 0)


def _mark(indexes: Sequence[BlockIndex], key: Key, marks: int, without: int = 0) -> None:
    for blocks in indexes:
        if blocks.sides is not None and blocks.state[slot := blocks.table.find(key)]:
            blocks.sides.marks[slot] = blocks.sides.marks[slot] & ~without | marks
