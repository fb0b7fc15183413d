"""The figures of docs/eviction.md."""

import time
from collections import defaultdict

import click
import numpy as np
from harness import row

from kvtier.eviction import POLICIES
from kvtier.eviction.learned.runs import SCALES
from kvtier.tools.sim import compare
from kvtier.tools.sim.compare import DEFAULT_SHARES, OPTIMUM
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.generators import GENERATORS, generate
from kvtier.tools.traces.reader import load

PAPER_BLOCK_TOKENS, PAPER_CAPACITIES, PAPER_BATCHES = 16, (3125, 6250, 12_500, 18_750), (1, 2, 4, 8)
PAPER_POLICIES = "lru", "dbl", "arc", "learned", "auto"


@click.group(help=__doc__, context_settings={"show_default": True})
def main():
    pass


@main.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False))
@click.option("--seed", default=0)
def gap(files, seed):
    """Each policy on these traces and on every generator. A trace whose gap is under half a point is not averaged."""
    closed, margins = defaultdict(list), defaultdict(list)
    row("Trace", "Policy", *(f"{share:.0%}" for share in DEFAULT_SHARES), "Gap closed", "CPU s")
    for source in (*files, *(f"generated:{name}" for name in GENERATORS)):
        trace, runs, cpu_s = load(source, seed=seed), defaultdict(list), defaultdict(float)
        for share in DEFAULT_SHARES:
            for policy in ("lru", "arc", "learned", "auto", OPTIMUM):
                began = time.process_time()
                runs[policy].append(compare.simulate(trace, policy, int(share * trace.unique_blocks)))
                cpu_s[policy] += (time.process_time() - began) / len(DEFAULT_SHARES)
        rates = {policy: np.array([100 * run.token_hit_rate for run in own]) for policy, own in runs.items()}
        shares = compare.gaps_closed([run for own in runs.values() for run in own])
        for policy, own in rates.items():
            closed[policy] += [shares[policy]] if policy in shares else []
            margins[policy].append(min(own - np.maximum(rates["lru"], rates["arc"])))
            share = f"{shares[policy]:.0%}" if policy in shares else ""
            row(trace.name, policy, *(f"{rate:.1f}" for rate in own), share, f"{cpu_s[policy]:.2f}")
    for policy in ("arc", "learned", "auto"):
        click.echo(
            f"{policy} closes {np.mean(closed[policy]):.1%} of the gap over {len(closed[policy])} traces, "
            f"and at worst is {min(margins[policy]):+.2f} points from the better of LRU and ARC."
        )


@main.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False))
def sizes(files):
    """How far `auto`'s estimates for other sizes are from replays at those sizes, in points."""
    shares = [0.01 * 2**power for power in range(6)]
    row("Trace", "Size", "Hit rate", *(f"At {scale:g} times" for scale in SCALES))
    for source in (*files, "generated:document-qa"):
        trace = load(source)
        tiers = {share: SimMemory(int(share * trace.unique_blocks), POLICIES["auto"]) for share in shares}
        rates = {
            share: 100 * replay(trace, SimCache([tier])).sum() / len(trace.blocks) for share, tier in tiers.items()
        }
        for share, tier in tiers.items():
            stats = tier.blocks.policy.stats()
            estimates = {scale * share: 100 * stats[f"hits_at_{scale:g}x"] / stats["uses"] for scale in SCALES}
            errors = (f"{rate - rates[size]:+.1f}" if size in rates else "" for size, rate in estimates.items())
            row(trace.name, f"{share:.0%}", f"{rates[share]:.1f}", *errors)


@main.command()
@click.option("--seed", default=0)
def paper(seed):
    """The document QA of Shen et al. (arXiv 2606.21238), by cache size and then by batch size."""
    trace = generate("document-qa", block_tokens=PAPER_BLOCK_TOKENS, seed=seed)
    row("Blocks", "Batch", *PAPER_POLICIES)
    cases = [(size, 1) for size in PAPER_CAPACITIES] + [(PAPER_CAPACITIES[1], batch) for batch in PAPER_BATCHES[1:]]
    for size, batch in cases:
        runs = (compare.simulate(trace, policy, size, batch=batch) for policy in PAPER_POLICIES)
        row(f"{size:,}", batch, *(f"{100 * run.token_hit_rate:.1f}" for run in runs))


@main.command()
@click.option("--requests", default=400)
@click.option("--capacity-blocks", default=200)
def ttft(requests, capacity_blocks):
    """The same questions at a 32nd of their length on a real model, with a real cache for each policy, in turns."""
    import torch
    import transformers

    import kvtier
    from kvtier.cli import DEMO_MODEL
    from kvtier.integrations.transformers import PrefixCache

    chunk_tokens, trace = 8, generate("document-qa", block_tokens=256, requests=requests)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32).eval()
    words = torch.randint(
        model.config.vocab_size, (trace.unique_blocks + 1, chunk_tokens), generator=torch.manual_seed(0)
    )
    with PrefixCache(model) as probe:
        host = {"capacity": capacity_blocks * chunk_tokens * probe.cache.spec.bytes_per_token}
    settings = {"chunk_tokens": chunk_tokens, "host": host}
    caches = {
        name: PrefixCache(model, kvtier.Settings(**settings, eviction=name)) for name in ("lru", "arc", "learned")
    }
    taken_s, hit_tokens, prompt_tokens = defaultdict(float), defaultdict(int), 0
    for number in range(len(trace)):
        blocks = trace.blocks[trace.starts[number] : trace.starts[number + 1]]
        prompt = torch.cat((words[blocks.tolist()].flatten(), words[0, :2]))[None]
        prompt_tokens += prompt.shape[1]
        turns, first_tokens = list(caches.items()), set()
        for name, cache in turns[number % len(turns) :] + turns[: number % len(turns)]:
            began = time.perf_counter()
            with torch.inference_mode():
                past = cache.restore(prompt)
                logits = model(prompt[:, cache.last_hit.tokens :], cache=past, logits_to_keep=1).logits
            taken_s[name] += time.perf_counter() - began
            hit_tokens[name] += cache.last_hit.tokens
            first_tokens.add(logits)
            cache.save(prompt, past)
        if not all(torch.allclose(own, logits, atol=0.01) for own in first_tokens):
            raise click.ClickException(f"The caches gave different logits for request {number}.")
    row("Policy", "Hit rate", "Mean TTFT ms", "Against LRU")
    for name, cache in caches.items():
        change = taken_s[name] / taken_s["lru"] - 1
        row(
            name,
            f"{100 * hit_tokens[name] / prompt_tokens:.1f}",
            round(1000 * taken_s[name] / requests),
            f"{change:+.1%}",
        )
        cache.close()


if __name__ == "__main__":
    main()
