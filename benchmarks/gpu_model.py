"""The time to a model's first token on a GPU, by recompute and from each tier. Its weights are random."""

import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import click
import harness
import torch
import transformers
from gpu_trials import require

import kvtier
from kvtier.integrations.transformers import PrefixCache

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
QUESTION_TOKENS = 20


def milliseconds(work, *arguments):
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = work(*arguments)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began), result


@torch.no_grad()
def first_token(model, ids, prefixes=None):
    past = prefixes.restore(ids) if prefixes else transformers.DynamicCache(config=model.config)
    logits = model(ids[:, past.get_seq_length() :], cache=past, logits_to_keep=1).logits
    return logits.argmax().item(), past


def measure(model, caches, tokens, rounds):
    """Return each source's times. The KV that a tier restores is compared with what the model computed."""
    ids = torch.randint(1, model.config.vocab_size, (1, tokens + QUESTION_TOKENS), device=model.device)
    computed, order, found = first_token(model, ids)[1], random.Random(0), defaultdict(list)
    for prefixes in caches.values():
        prefixes.save(ids, computed)
        prefixes.cache.flush()
    for _ in range(rounds + 1):
        for source in order.sample(["recompute", *caches], len(caches) + 1):
            taken_ms, (_, past) = milliseconds(first_token, model, ids, caches.get(source))
            found[source].append(taken_ms)
            if source in caches:
                require(caches[source].last_hit.by_tier == {source: tokens}, f"the prefix did not come from {source}")
                require(torch.equal(leading(past, tokens), leading(computed, tokens)), "the bytes differ")
    return {source: found[source][1:] for source in ("recompute", *caches)}


def leading(past, tokens):
    return torch.cat([own[:, :, :tokens] for layer in past.layers for own in (layer.keys, layer.values)])


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--tokens", "lengths", multiple=True, default=[2048, 8192, 32768], type=click.IntRange(256))
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(parent, lengths, rounds):
    if not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} sees no GPU.")
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    lengths = [tokens - tokens % 256 for tokens in lengths]
    room = {"capacity": max(lengths) * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim}
    with harness.scratch(parent) as directory, ExitStack() as stack:
        tiers = {"hbm": room, "host": room, "ssd": {"capacity": 2 * room["capacity"], "path": directory / "store"}}
        caches = {}
        for name, tier in tiers.items():
            settings = kvtier.Settings(eviction="lru", transfer={"timeout": 60}, **{name: tier})
            caches[name] = stack.enter_context(PrefixCache(model, settings, revision="random"))
        click.echo(
            f"{torch.cuda.get_device_name()}: Llama-3-8B's shape, and {QUESTION_TOKENS} new tokens. Milliseconds.\n"
        )
        click.echo("| Cached tokens | Recompute | From hbm | From host | From ssd |\n" + "|---" * 5 + "|")
        for tokens in lengths:
            times = measure(model, caches, tokens, rounds).values()
            cells = [f"{statistics.median(own):.0f} ({min(own):.0f} to {max(own):.0f})" for own in times]
            click.echo(f"| {tokens:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
