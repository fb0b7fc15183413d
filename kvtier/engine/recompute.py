"""Declining the end of a get when the model would recompute it sooner than the links would load it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from kvtier.engine.calls.args import CallArgs
from kvtier.engine.calls.pacing import BATCH_BLOCKS
from kvtier.errors import Reason
from kvtier.index.digests import namespace_start
from kvtier.keys import Key
from kvtier.memory.copier import Copier
from kvtier.policy.recompute import Prefill, Stretch, worth_loading
from kvtier.policy.tiering import plan_get
from kvtier.runtime import clock
from kvtier.tiers.stack import TierStack, link_queues
from kvtier.transfer.flow import Flow


class Declined(NamedTuple):
    """The end of a chain that is held, and not worth loading."""

    stop: int
    """The position of its first block."""
    blocks: int
    load_s: float
    recompute_s: float

    def applied_to(self, args: CallArgs) -> CallArgs:
        return replace(args.up_to(self.stop), beyond=Reason.SLOWER_THAN_RECOMPUTE)


class LoadEstimator:
    """Compares the prefill speed that callers report with the time that a load would take on the links as they are."""

    def __init__(self, tiers: TierStack, copier: Copier, chunk_tokens: int) -> None:
        self._tiers, self._copier, self._chunk_tokens = tiers, copier, chunk_tokens
        self._prefill: dict[bytes, Prefill] = {}  # by namespace
        self._accepted: dict[Flow, tuple[Key | None, Counter[str]]] = {}  # first block to be read, and bytes by link

    def report_prefill(self, namespace: bytes, start: int, stop: int, seconds: float) -> None:
        self._prefill.setdefault(namespace_start(namespace), Prefill()).report(start, stop, seconds)

    def may_decline(self, args: CallArgs) -> bool:
        return bool(self._prefill) and args.chain.linked and namespace_start(args.chain.namespace) in self._prefill

    def decline(
        self, args: CallArgs, flow: Flow, ends: Sequence[int] | None, checkpoint: Sequence[Key]
    ) -> Declined | None:
        """Return what a get should leave out. The rest counts as load on the links until `forget`.

        A hybrid model has the `ends` at which its hit may stop, and the keys of the `checkpoint` at the last of them.
        """
        chain, now_s = args.chain, clock.now_s()
        io_queues = link_queues(self._tiers.all)
        last_link = "hbm_write" if args.buffers is None or args.buffers.on_gpu else "host_copy"
        queues, stretches = self._copier.queues | io_queues, list(self._stretches(chain.keys, args.first, last_link))
        beside = list(self._stretches(checkpoint, 0, last_link))
        starts = zip((args.first, *(stretch.stop for stretch in stretches)), stretches, strict=False)
        first_read = next((chain.keys[start] for start, stretch in starts if io_queues.keys() & stretch.links), None)

        devices = {f"{name}_read": len(tier.link_sets) for tier in self._tiers for name in tier.link_sets}

        @cache
        def announced(link: str) -> dict[Flow, int]:
            """Return what the other gets will move over a link. Gets that begin at the same block share their reads."""
            return {
                other: 0 if link in io_queues and key == first_read else link_bytes[link] // devices.get(link, 1)
                for other, (key, link_bytes) in self._accepted.items()
            }

        stop, load_s, recompute_s = worth_loading(
            args.first,
            stretches,
            self._prefill[namespace_start(chain.namespace)],
            self._chunk_tokens,
            lambda link, size_bytes: queues[link].link.estimate_s(
                size_bytes // devices.get(link, 1), chain.tenant, announced(link), now_s
            ),
            ends,
            beside,
        )
        self._accepted[flow] = first_read, (link_bytes := Counter[str]())
        for stretch in [own for own in stretches if own.stop <= stop] + beside * (stop > args.first):
            link_bytes.update(dict.fromkeys(stretch.links, stretch.size_bytes))
        held = stretches[-1].stop if stretches else stop
        return Declined(stop, held - stop, load_s, recompute_s) if stop < held else None

    def forget(self, flow: Flow) -> None:
        self._accepted.pop(flow, None)

    def _stretches(self, keys: Sequence[Key], position: int, last_link: str) -> Iterator[Stretch]:
        while position < len(keys) and (plan := plan_get(self._tiers.survey(keys[position : position + BATCH_BLOCKS]))):
            tier, _, slots = plan.serving
            position += len(slots)
            yield Stretch(position, sum(tier.blocks.stored_sizes(slots)), tier.route(last_link))
