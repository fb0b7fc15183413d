"""Telling eviction of a hit."""

from kvtier.engine.calls.args import RequestUsage
from kvtier.keys import Chain
from kvtier.policy.tiering import GetPlan
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack


def count_use(
    tiers: TierStack, chain: Chain, use: RequestUsage | None, position: int, count: int, plan: GetPlan[Tier]
) -> None:
    """Count a hit of the blocks from `position` on. A request counts once for each block, however often it asks."""
    skip = 0
    if use is not None:
        skip, use.counted = max(use.counted - position, 0), max(use.counted, position + count)
    plan.serving.tier.blocks.touch(plan.serving.slots[skip:count])
    for tier, _, slots in plan.other_copies:
        tier.blocks.touch(slots[skip:count])
        tier.blocks.damper.reset(slots[:count])  # their promotion has paid off
    for tier in tiers.roles.drives if skip < count else ():
        tier.share_use(chain, position + skip, position + count, is_hit=True)
