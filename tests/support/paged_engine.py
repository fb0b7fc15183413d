"""A stand-in for an engine with paged pools, whose model is that of `hybrids`. Every step checks the KV before it."""

import torch

import kvtier
from tests.support.hybrids import UNSET, values
from tests.support.tensors import CHUNK, bits

PAGE = 4  # rows


class WrongKv(AssertionError):
    pass


class PagedEngine:
    """Each part has a pool of its own: one tensor for each layer. A page is overwritten as soon as it is free."""

    def __init__(self, spec, pages=256, device="cpu"):
        self.parts, self.pools = spec.parts, {}
        for part in spec.parts:
            layers, planes, _, heads, dim = part.dense_shape(0)
            shape = (pages, *part.shape) if part.state else (planes, pages, PAGE, heads, dim)
            dtype = getattr(torch, part.dtype)
            self.pools[part.name] = [torch.empty(shape, dtype=dtype, device=device) for _ in range(layers)]
        self.free = {part.name: [] for part in spec.parts}
        self.take_back([(part.name, page) for part in spec.parts for page in range(pages)])

    def take_back(self, pages):
        parts = {part.name: part for part in self.parts}
        for name, page in pages:
            assert page not in self.free[name]
            self.free[name].append(page)
            for layer in self.pools[name]:
                (layer[page] if parts[name].state else layer[:, page]).view(torch.uint8).fill_(UNSET)

    def allocate(self, tokens, table=None):
        table = table or {part.name: [] for part in self.parts}
        for part in self.parts:
            count = 1 if part.state else -(-tokens // (PAGE * part.every))
            table[part.name] += [self.free[part.name].pop() for _ in range(count - len(table[part.name]))]
        return table

    def slide(self, table, count):
        """Take the pages that lie behind each window out of a table, and return them."""
        behind = {}
        for part in (part for part in self.parts if part.window):
            pages = max(count + 1 - part.window, 0) // PAGE
            behind[part.name], table[part.name][:pages] = table[part.name][:pages], [-1] * pages
        return behind

    def compute(self, tokens, start, stop, table):
        self.check(tokens, start, table, recent=None if stop > start + 1 else 2)
        self.allocate(stop, table)
        for part in self.parts:
            for row in [0] if part.state else range(start // part.every, stop // part.every):
                wanted = values(part, tokens[: stop if part.state else (row + 1) * part.every])
                for place, own in zip(self._places(part, table, row), wanted, strict=True):
                    place.copy_(own.view(place.shape))

    def check(self, tokens, count, table, recent=None):
        """Raise unless the pages have all that the model needs to go on after `count` tokens, or its `recent` rows."""
        for part in self.parts if count else ():
            first = max(count + 1 - part.window, 0) if part.window else 0
            for row in [0] if part.state else range(first, count // part.every)[-(recent or count) :]:
                wanted = values(part, tokens[: count if part.state else (row + 1) * part.every])
                found = bits(torch.stack(self._places(part, table, row))).cpu()
                if not torch.equal(found.flatten(), bits(wanted).flatten()):
                    raise WrongKv(f"{part.name} has wrong bytes in row {row}, after {count} tokens")

    def _places(self, part, table, row):
        page = table[part.name][row // PAGE]
        assert page >= 0
        return [layer[page] if part.state else layer[:, page, row % PAGE] for layer in self.pools[part.name]]


def settings(**given):
    return kvtier.Settings(**{"chunk_tokens": CHUNK, "host": {"capacity": "8MiB"}} | given)


async def settle(pool, engine=None):
    """Poll until nothing runs. Return the hits by their owners."""
    hits = {}
    while True:
        loaded, free = await pool.poll(timeout=10)
        hits |= dict(loaded)
        if engine is not None:
            engine.take_back(free)
        if not pool._tracker.is_busy:
            return hits


async def prefill(pool, engine, tokens, *, release=True, **options):
    """Serve a prompt as a loop would. Return its hit, its request and its table."""
    request, table = pool.request(tokens, **options), engine.allocate(len(tokens))
    request.load(table)
    hit = (await settle(pool, engine))[request]
    count = hit.tokens
    engine.check(tokens, count, table)
    while count < len(tokens):
        start, count = count, min(len(tokens), request.next_checkpoint)
        engine.compute(tokens, start, count, table)
        request.computed(count, tokens, table)
    if release:
        request.release(table)
    await settle(pool, engine)
    return hit, request, table
