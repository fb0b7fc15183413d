"""A continuous-batching loop with chunked prefill, preemption and aborts. The lines for kvtier say so.

It needs the `transformers` extra. After `make setup`: .venv/bin/python examples/serve.py
It leaves a store in ./kv-store, so a second run hits from the start. KVTIER_ENABLED=false turns the cache off.
"""

from dataclasses import dataclass, field
from pathlib import Path

from clients import ANSWER_TOKENS, Client, clients
from paged_model import PAGE_TOKENS, PagedModel, Piece

import kvtier  # kvtier

SETTINGS = Path(__file__).with_name("kv.toml")
PAGES = 25  # too few for all clients at once
STEP_TOKENS = 64


@dataclass(eq=False)
class Sequence:
    client: Client
    tokens: list[int]
    end: int
    table: list[int] = field(default_factory=list)
    have: int | None = None
    """How many tokens have KV, once it may run."""
    reused: int = 0


class Scheduler:
    def __init__(self, model, pool):
        self.model, self.pool = model, pool
        self.free, self.waiting, self.running = list(range(PAGES)), [], []
        self.steps = self.computed = 0

    def serve(self):
        for client in clients(self.model.tokenizer):
            self.arrive(client)
        while self.waiting or self.running:
            batch, is_short_of_pages = self.schedule()
            if not is_short_of_pages:
                self.admit()
            if batch:
                self.run(batch)
            loaded, free = self.pool.poll(timeout=0 if batch else 1)  # kvtier
            for seq, hit in loaded:  # kvtier
                seq.have = seq.reused = hit.tokens  # kvtier
            self.free += free
        print(f"Computed {self.computed} tokens.")

    def arrive(self, client):
        if prompt := client.ask(self.model.tokenizer):
            self.waiting.append(seq := Sequence(client, prompt, len(prompt) + ANSWER_TOKENS))
            seq.kv = self.pool.request(seq.tokens, owner=seq)  # kvtier

    def admit(self):
        """Start the waiting sequences that there are pages for, except those whose prefix another is computing."""
        for seq in [*self.waiting]:
            if not seq.kv.coming and self.allocate(seq, len(seq.tokens)):  # kvtier
                self.waiting.remove(seq)
                self.running.append(seq)
                seq.kv.load(seq.table)  # kvtier

    def schedule(self):
        """Return how far each sequence gets in this step, the oldest first, and whether one lacked a page."""
        batch, budget = {}, STEP_TOKENS
        for seq in [seq for seq in self.running if seq.have is not None]:
            if (stop := min(len(seq.tokens), seq.have + budget)) == seq.have:
                break
            if not self.allocate(seq, stop):
                if sum(len(own.table) for own in self.running) == PAGES:  # none are on their way back
                    self.preempt(self.running[-1])
                return batch, True
            batch[seq], budget = stop, budget - (stop - seq.have)
        return batch, False

    def run(self, batch):
        pieces = [Piece(seq.tokens, seq.have, stop, seq.table) for seq, stop in batch.items()]
        for (seq, stop), token in zip(batch.items(), self.model.step(pieces), strict=True):
            self.computed, seq.have = self.computed + stop - seq.have, stop
            seq.kv.computed(seq.have, seq.tokens, seq.table)  # kvtier
            if stop == len(seq.tokens):
                seq.tokens.append(token)
            if len(seq.tokens) == seq.end:
                answer = self.model.tokenizer.decode(seq.tokens[-ANSWER_TOKENS:])
                self.finish(seq, f"reused {seq.reused} tokens: {answer!r}")
                seq.client.tokens = seq.tokens
                self.arrive(seq.client)
        self.steps += 1
        for seq in [seq for seq in self.waiting + self.running if seq.client.patience == self.steps]:
            self.finish(seq, "hung up")

    def allocate(self, seq, tokens):
        if has_room := (count := -(-tokens // PAGE_TOKENS) - len(seq.table)) <= len(self.free):
            seq.table += [self.free.pop() for _ in range(count)]
        return has_room

    def preempt(self, seq):
        print(f"{seq.client.name} is preempted")
        seq.kv.preempt(seq.table)  # kvtier
        seq.table, seq.have = [], None
        self.running.remove(seq)
        self.waiting.insert(0, seq)

    def finish(self, seq, how):
        print(seq.client.name, how, flush=True)
        seq.kv.release(seq.table)  # kvtier
        (self.running if seq in self.running else self.waiting).remove(seq)


if __name__ == "__main__":
    model = PagedModel(PAGES)
    with kvtier.BlockingKVCache(kvtier.KVSpec(**model.facts), kvtier.Settings.from_file(SETTINGS)) as cache:  # kvtier
        Scheduler(model, cache.attach(model.pool)).serve()  # kvtier
