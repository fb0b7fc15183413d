"""The figures of docs/vllm-eviction.md. `make bench-vllm-eviction ARGS=COMMAND` runs this where vLLM is installed."""

import gc
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import click
from harness import row

from kvtier.tools.sim.compare import DEFAULT_SHARES
from kvtier.tools.traces.generators import generate
from kvtier.tools.traces.reader import load
from tests.system.engine_environment import MODEL
from tests.system.vllm import cache_managers as managers
from tests.system.vllm.engine import PAGE, running

POLICIES = "lru", "arc", "learned"
MODELS = {
    "full": lambda page: [managers.full(page)],
    "window": lambda page: [managers.full(page), *[managers.window(page, 1024)] * 5],
    "state": lambda page: [managers.full(page), *[managers.state(page)] * 3],
}
model_option = click.option(
    "--model",
    default="full",
    type=click.Choice(MODELS),
    help="Beside full attention: 5 groups of windows, or 3 of states.",
)
ram_option = click.option("--ram", is_flag=True, help="The RAM tier of a full-attention model, not the block pool.")


def _manager(policy, pages, model, page, ram):
    return managers.ram_manager(policy, pages) if ram else managers.gpu_manager(policy, pages, MODELS[model](page))


def _serve(manager, request, page, ram, answer=()):
    """Return how many tokens the request hit."""
    return page * managers.serve_from_ram(manager, *request) if ram else managers.serve(manager, request, answer=answer)


@click.group(help=__doc__, context_settings={"show_default": True})
def main():
    pass


@main.command()
@click.argument("sources", nargs=-1, required=True)
@model_option
@ram_option
@click.option("--page-tokens", type=int, help="The default is the trace's block.")
@click.option("--share", "shares", multiple=True, default=DEFAULT_SHARES, help="Of the trace's distinct blocks.")
@click.option("--requests", type=int)
def hits(sources, model, ram, page_tokens, shares, requests):
    """Hit rates of vLLM's real managers on traces, one request at a time. A prompt that does not fit hits nothing."""
    row("Trace", "Policy", *(f"{share:.0%}" for share in shares))
    for source in sources:
        trace = load(source, requests=requests)
        page = page_tokens or trace.block_tokens
        if trace.block_tokens % page:
            raise click.UsageError(f"--page-tokens must divide the trace's block of {trace.block_tokens} tokens.")
        split = trace.block_tokens // page
        cases = [(policy, share) for policy in (managers.RAM_POLICIES if ram else POLICIES) for share in shares]
        sizes = {share: round(share * trace.unique_blocks) * split for share in shares}
        caches = {(policy, share): _manager(policy, sizes[share], model, page, ram) for policy, share in cases}
        hit_tokens = defaultdict(int)
        for number, blocks in enumerate(trace.requests()):
            pages = [block * split + part for block in blocks.tolist() for part in range(split)]
            request = managers.ram_request(number, pages) if ram else managers.request_of_pages(number, pages, page)
            for case, cache in caches.items():
                hit_tokens[case] += _serve(cache, request, page, ram)
        for policy in dict(cases):
            row(trace.name, policy, *(f"{100 * hit_tokens[policy, s] / trace.input_tokens.sum():.1f}" for s in shares))


@main.command()
@model_option
@ram_option
@click.option("--pages", default=32_768)
@click.option("--prompt-tokens", default=32_768)
@click.option("--answer-tokens", default=0)
@click.option("--documents", default=64, help="Each prompt is one of these, by Zipf's law, and a question. 0: all new.")
@click.option("--requests", default=400)
def cpu(model, ram, pages, prompt_tokens, answer_tokens, documents, requests):
    """The CPU time of the cache manager's calls, without hashing. The policies take turns at each request."""
    rng, caches = random.Random(0), {policy: _manager(policy, pages, model, PAGE, ram) for policy in POLICIES}
    gc.freeze()  # as vLLM does once it has started
    times_ms, hit_tokens, warm_up = defaultdict(list), defaultdict(int), requests // 4
    weights = [1 / rank for rank in range(1, documents + 1)]
    for number in range(requests):
        (document,) = rng.choices(range(documents), weights) if documents else (number,)
        tokens = [document] * (prompt_tokens - 70) + [number] * 70
        hashed = managers.request_of(number, tokens + [1] * answer_tokens, PAGE)
        for policy in rng.sample(POLICIES, len(POLICIES)):
            if ram:
                request = managers.ram_request(number, [hash(each) % 2**64 for each in hashed.block_hashes])
            else:
                request = managers.request_of(number, tokens, None)
                request.block_hashes = hashed.block_hashes
            began = time.process_time()
            hit = _serve(caches[policy], request, PAGE, ram, [1] * answer_tokens)
            if number >= warm_up:
                times_ms[policy].append(1000 * (time.process_time() - began))
                hit_tokens[policy] += hit
    gc.unfreeze()
    row("Policy", "Hit rate", "Mean ms a request", "Against LRU", "Most ms")
    for policy in POLICIES:
        own = times_ms[policy]
        rate, ratio = 100 * hit_tokens[policy] / len(own) / prompt_tokens, sum(own) / sum(times_ms["lru"])
        row(policy, f"{rate:.1f}", f"{statistics.mean(own):.2f}", f"{ratio:.2f}", f"{max(own):.1f}")


@main.command()
@click.option("--requests", default=300)
@click.option("--pages", default=100)
def ttft(requests, pages):
    """The document QA of docs/eviction.md at a 32nd of its length, on a real engine for each policy, in turns."""
    trace, rng = generate("document-qa", block_tokens=32 * PAGE, requests=requests), random.Random(0)
    words = [rng.choices(range(100, 40_000), k=PAGE) for _ in range(trace.unique_blocks + 1)]
    options = {"num_gpu_blocks_override": pages + 1, "max_num_batched_tokens": 512}
    taken_s, cpu_s, hit_tokens, prompt_tokens = defaultdict(float), defaultdict(float), defaultdict(int), 0
    with ExitStack() as stack:
        engines = {
            policy: stack.enter_context(running(MODEL, **options, **managers.scheduler_option(policy)))
            for policy in POLICIES
        }
        for number, blocks in enumerate(trace.requests()):
            prompt = [word for block in blocks.tolist() for word in words[block]] + rng.choices(range(100, 40_000), k=3)
            prompt_tokens += len(prompt)
            first_tokens = set()
            for policy in rng.sample(POLICIES, len(POLICIES)):
                engine = engines[policy]
                used_s, began = engine.call(lambda llm: time.process_time()), time.perf_counter()
                answer = engine.generate(prompt, 1)
                taken_s[policy] += time.perf_counter() - began
                cpu_s[policy] += engine.call(lambda llm: time.process_time()) - used_s
                hit_tokens[policy] += answer.cached
                first_tokens.update(answer.tokens)
            if len(first_tokens) > 1:
                raise click.ClickException(f"The engines gave different tokens for request {number}.")
    row("Policy", "Hit rate", "Mean TTFT ms", "Mean CPU ms")
    for policy in POLICIES:
        means = (
            f"{1000 * own[policy] / requests:.0f} ({own[policy] / own['lru'] - 1:+.1%})" for own in (taken_s, cpu_s)
        )
        row(policy, f"{100 * hit_tokens[policy] / prompt_tokens:.1f}", *means)


if __name__ == "__main__":
    main()
