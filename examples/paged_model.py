"""What both serving loops share: a real model whose KV lives in a paged pool, and some conversations to serve."""

from types import SimpleNamespace

import torch
import transformers

import kvtier

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_TOKENS, CHUNK_TOKENS, MAX_TOKENS, ANSWER_TOKENS = 16, 32, 320, 8
RUNNING = 2  # conversations that the loop's own pool has room for
QUESTIONS = [("What is in the parcel?", "The parcel holds"), ("Where is the parcel going?", "It is going to")]
PARCELS = [("Oslo", "books"), ("Lima", "tea"), ("Cairo", "shoes"), ("Delhi", "maps"), ("Quito", "seeds")]


class PagedModel:
    """Plain transformers has no paged attention, so each step gathers its pages. A real kernel would not."""

    def __init__(self):
        transformers.logging.disable_progress_bar()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(self.device)
        config = self.model.config
        sizes = {
            "layers": config.num_hidden_layers,
            "kv_heads": config.num_key_value_heads,
            "head_dim": config.head_dim,
        }
        self.spec = kvtier.KVSpec(model=MODEL, dtype="float32", **sizes)
        slots = torch.zeros(self.spec.shape(RUNNING * MAX_TOKENS), device=self.device)
        self.pool = slots.unflatten(2, (-1, PAGE_TOKENS))  # layer, kv, page, token, head, dim
        self.free_tables = torch.randperm(self.pool.shape[2]).view(RUNNING, -1).tolist()

    def settings(self, store):
        """HBM for about two conversations, host RAM for three, and flash for the rest."""
        conversation_bytes = 160 * self.spec.bytes_per_token
        return kvtier.Settings(
            chunk_tokens=CHUNK_TOKENS,
            hbm={"capacity": 2 * conversation_bytes, "device": self.device},
            host={"capacity": 3 * conversation_bytes},
            ssd={"path": store, "capacity": "256MiB"},
        )

    def conversations(self):
        for number, (city, goods) in enumerate(PARCELS):
            stops = " ".join(f"On day {day} it passed depot {number * 10 + day}." for day in range(1, 9))
            note = f"Parcel {number} holds {goods} and is going to {city}. {stops}"
            yield SimpleNamespace(name=city, tokens=self._encode(f"<|im_start|>system\n{note}"))

    def ask(self, conversation, question):
        """A question comes with the first words of its answer, which keeps so small a model to the point."""
        turn = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}".format(*question)
        conversation.tokens += self._encode(turn)

    @torch.inference_mode()
    def step(self, tokens, start, table):
        """Compute the KV of `tokens[start:]` into the pages of `table`, and return the next token."""
        positions = torch.arange(len(tokens), device=self.device)
        pages, offsets = torch.tensor(table, device=self.device)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        past = transformers.DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(self.pool[:, :, pages[:start], offsets[:start]] if start else ()):
            past.update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None], layer)
        logits = self.model(torch.tensor([tokens[start:]], device=self.device), cache=past, logits_to_keep=1).logits
        new = torch.stack([torch.cat([layer.keys, layer.values])[:, :, start:] for layer in past.layers])
        self.pool[:, :, pages[start:], offsets[start:]] = new.transpose(2, 3)
        return int(logits[0, -1].argmax())

    def report(self, conversation, prompt_tokens, hit):
        answer = self.tokenizer.decode(conversation.tokens[prompt_tokens:], skip_special_tokens=True)
        print(f"{conversation.name}: {prompt_tokens} tokens, reused {hit.by_tier}: {answer!r}", flush=True)

    def _encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)
