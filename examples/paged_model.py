"""A real model whose KV lives in a paged pool, and which runs prefills and decodes in one batch. No kvtier here."""

from typing import NamedTuple

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_TOKENS = 16


class Piece(NamedTuple):
    """One sequence's part of a batch: compute `tokens[start:stop]` into the pages of `table`."""

    tokens: list[int]
    start: int
    stop: int
    table: list[int]


class PagedModel:
    """Its attention gathers each sequence's pages, where a real engine has a kernel that reads them in place."""

    def __init__(self, pages):
        transformers.logging.disable_progress_bar()
        transformers.AttentionInterface.register("paged_example", paged_attention)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        options = {"dtype": torch.float32, "attn_implementation": "paged_example"}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **options).to(self.device)
        config = self.model.config
        layers, heads, dim = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        self.facts = {"model": MODEL, "dtype": "float32", "layers": layers, "kv_heads": heads, "head_dim": dim}
        self.pool = torch.zeros(layers, 2, pages, PAGE_TOKENS, heads, dim, device=self.device)

    @torch.inference_mode()
    def step(self, batch, before_layer=lambda layer: None):
        """Run a batch of pieces, and return the token that follows each. A layer's pages are used after its hook."""
        tokens = self._tensor([token for piece in batch for token in piece.tokens[piece.start : piece.stop]])
        positions = self._tensor([at for piece in batch for at in range(piece.start, piece.stop)])
        slots = [self._slots(piece) for piece in batch]
        counts = [piece.stop - piece.start for piece in batch]
        paged = {"pool": self.pool.flatten(2, 3), "slots": slots, "counts": counts, "before_layer": before_layer}
        hidden = self.model.model(tokens[None], position_ids=positions[None], use_cache=False, **paged)
        last = hidden.last_hidden_state[0, self._tensor(counts).cumsum(0) - 1]
        return self.model.lm_head(last).argmax(-1).tolist()

    def _slots(self, piece):
        """Return where each of a sequence's tokens lies in the pool."""
        positions = torch.arange(piece.stop, device=self.device)
        return self._tensor(piece.table)[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    def _tensor(self, numbers):
        return torch.tensor(numbers, device=self.device)


def paged_attention(module, queries, keys, values, _mask, *, pool, slots, counts, before_layer, scaling, **_):
    """Write each sequence's new keys and values to its pages, and attend to all that it has there."""
    before_layer(module.layer_idx)
    layer, outputs = pool[module.layer_idx], []
    new = torch.cat([keys, values]).transpose(1, 2).split(counts, 1)
    for own_queries, own_new, own_slots in zip(queries.split(counts, 2), new, slots, strict=True):
        count, total = own_queries.shape[2], len(own_slots)
        layer[:, own_slots[total - count :]] = own_new
        all_keys, all_values = layer[:, None, own_slots].transpose(2, 3)
        mask = torch.ones(count, total, dtype=torch.bool, device=layer.device).tril(total - count)
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(own_queries, all_keys, all_values, mask, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, 2).transpose(1, 2), None
