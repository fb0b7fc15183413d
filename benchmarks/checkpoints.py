"""Which windows and states to keep: the simulated hit rates of docs/eviction.md, against simple rules."""

from dataclasses import replace
from itertools import product

import click

from benchmarks.harness import row
from benchmarks.models import MODELS
from kvtier.eviction import POLICIES
from kvtier.keys import Origin
from kvtier.policy.checkpoints import Occasion, occasion_of
from kvtier.policy.hits import needed
from kvtier.settings.units import GIB, TIB
from kvtier.tensors.layout import BlockLayout
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.reader import load

SHARES = (0.003, 0.01, 0.03, 0.1, 0.3, 5.0)  # the last holds a checkpoint for every chunk of each model


class EveryOffered(SimCache):
    """kvtier's rules, for a caller that offers a state at every chunk."""

    def __init__(self, tiers, layout):
        super().__init__(tiers, layout)
        self.offers_every_chunk = True


class EveryChunk(SimCache):
    """Keeps a checkpoint at every chunk that a request computes, and leaves them all to the eviction policy."""

    def put(self, chain):
        # A prompt that is too long for the tier keeps its head, as it would if it were put chunk by chunk.
        fitting = self.tiers[0].blocks.capacity_bytes // (self._block_bytes + sum(self._side_bytes))
        computed_from = self.last_hit(chain := replace(chain, keys=chain.keys[:fitting]))
        self._put(self.tiers, chain, "prefill", None)
        computed = range(computed_from, self.held(chain))
        self._put_sides(self.tiers, Origin(chain, 0), [computed] * len(self._layouts))


class EachEnd(SimCache):
    """Keeps a checkpoint at the last chunk of each prompt, and leaves them all to the eviction policy."""

    def put(self, chain):
        self._put(self.tiers, chain, "prefill", None)
        if self.held(chain) == (end := len(chain.keys)):
            self._put_sides(self.tiers, Origin(chain, 0), [needed([end], side.span) for side in self._layouts])


class LastAlone(EachEnd):
    """Keeps a conversation's last checkpoint alone: one that a prompt goes on from leaves first, except at a fork."""

    def put(self, chain):
        blocks, hit = self.tiers[0].blocks, self.last_hit(chain)
        if 0 < hit < len(chain.keys) and occasion_of([blocks], chain.keys[:hit]) is not Occasion.BRANCH:
            older, _ = self._side_chain(chain, [needed([hit], side.span) for side in self._layouts])
            blocks.finish(blocks.stored(older.keys))
        super().put(chain)


RULES = {"kvtier": SimCache, "offered": EveryOffered, "every": EveryChunk, "ends": EachEnd, "last": LastAlone}
SIMPLE_RULES = "every", "ends", "last"


def layout_of(model, chunk_tokens):
    """Return a model's layout with each checkpoint in one block, which is several times quicker to replay."""
    layout = BlockLayout(MODELS[model], chunk_tokens)
    slices = [own for side in layout.sides for own in side.slices]
    layout.sides = [layout.sides[0]._replace(slices=slices)]
    return layout


def run(trace, layout, rule, policy, capacity_bytes, flash=False):
    tier = (LogTier if flash else SimMemory)(capacity_bytes, POLICIES[policy])
    rate = 100 * trace.token_share(replay(trace, RULES[rule]([tier], layout)))
    return rate, tier.blocks.counters.written_bytes + (tier.rewritten_bytes if flash else 0)


@click.command(context_settings={"show_default": True})
@click.argument("sources", nargs=-1)
@click.option("--model", "models", type=click.Choice(list(MODELS)), multiple=True, default=list(MODELS))
@click.option("--share", "shares", multiple=True, default=SHARES, help="The tier's size, in the trace's distinct rows.")
@click.option("--rule", "rules", type=click.Choice(list(RULES)), multiple=True, default=list(RULES))
@click.option("--policy", type=click.Choice(list(POLICIES)), default="arc")
@click.option("--flash", is_flag=True, help="Replay on the SSD log, and count what reclaim rewrites as written.")
def main(sources, models, shares, rules, policy, flash):
    """Replay traces on one simulated tier. Each cell is a token hit rate in %, with the TiB that were written."""
    row("Trace", "Model", "Share", "GiB", *rules, "kvtier less the best simple rule")
    for trace in map(load, sources or ("generated:chat", "generated:document-qa")):
        for model, share in product(models, shares):
            layout = layout_of(model, trace.block_tokens)
            capacity_bytes = int(share * trace.unique_blocks * layout.chunk_bytes)
            own = [rule for rule in rules if rule != "offered" or layout.states]  # windows are offered anyway
            results = {rule: run(trace, layout, rule, policy, capacity_bytes, flash) for rule in own}
            cells = {rule: f"{rate:.2f} ({size / TIB:.2f})" for rule, (rate, size) in results.items()}
            simple = [results[rule][0] for rule in SIMPLE_RULES if rule in results]
            margin = f"{results['kvtier'][0] - max(simple):+.2f}" if simple and "kvtier" in results else ""
            size = f"{capacity_bytes / GIB:,.1f}"
            row(trace.name, model, f"{share:.1%}", size, *(cells.get(rule, "") for rule in rules), margin)


if __name__ == "__main__":
    main()
