"""The figures of docs/wear.md: each strategy on an FDP drive, with one worker, decode blocks and no packing."""

import math
import statistics
from collections import defaultdict
from itertools import product

import click
from harness import row

from kvtier.eviction import POLICIES
from kvtier.placement import STRATEGIES
from kvtier.tools.sim.log import DEFAULT_PLACEMENT as DEFAULT
from kvtier.tools.sizing.blocks import ReplicaLayout
from kvtier.tools.sizing.model import default_model
from kvtier.tools.traces.reader import load
from kvtier.tools.wear.drive import SimDrive
from kvtier.tools.wear.study import WearCase, WearStudy

FILL = 0.9
SHARES = 0.05, 0.1, 0.25


@click.command(help=__doc__)
@click.argument("sources", nargs=-1, required=True)
def main(sources):
    cases, relative = {name: WearCase("fdp", name, 1, True) for name in STRATEGIES}, defaultdict(list)
    row("Trace", "Policy", "Store", "Unlimited", *STRATEGIES)
    for trace, policy, share in product(map(load, sources), ("arc", "learned"), SHARES):
        layout = ReplicaLayout(default_model(), trace.block_tokens)
        drive = SimDrive.sized(
            trace, layout, math.ceil(share * trace.unique_blocks / FILL) * layout.chunk_bytes, None, FILL
        )
        results = WearStudy(trace, layout, layout, POLICIES[policy], drive, cases.values()).run()
        found = {name: results[case] for name, case in cases.items()}
        for name, wear in found.items():
            relative[name].append(wear.nand_bytes_per_token / found[DEFAULT].nand_bytes_per_token)
        cells = (f"{wear.total_amplification:.2f} / {100 * wear.token_hit_rate:.1f}" for wear in found.values())
        row(trace.name, policy, f"{share:.0%}", f"{100 * found[DEFAULT].reference_hit_rate:.1f}", *cells)
    for name, ratios in relative.items():
        mean = statistics.geometric_mean(ratios)
        click.echo(f"{name}: {mean:.3f} ({min(ratios):.3f} to {max(ratios):.3f}) times {DEFAULT}'s NAND bytes a token.")


if __name__ == "__main__":
    main()
