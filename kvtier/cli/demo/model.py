"""Loads and prompts the demo's model, and times and fingerprints its answers."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch
import transformers

from kvtier.cli.demo.document import INTRODUCTION, log_lines
from kvtier.errors import KVTierError

_ANSWER_TOKENS = 24
_QUESTION_ROOM_TOKENS = 160


@dataclass(frozen=True, slots=True)
class DemoAnswer:
    """One generated answer, with its timings."""

    text: str
    load_ms: float
    """The time until the model began on the prompt, which is spent loading the cached prefix."""
    ttft_ms: float
    digest: str
    """A hash of every token and every logit."""


class _Stopwatch:
    """A transformers streamer that notes the time when `generate` passes it the prompt, and then each token."""

    def __init__(self) -> None:
        self.times_s = [time.perf_counter()]

    def put(self, tokens: torch.Tensor) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


class DemoModel:
    """A Hugging Face model with its tokenizer, and a document of the wanted length to ask about."""

    def __init__(self, name: str, document_tokens: int) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        # cuDNN's attention gives other logits from one run to the next, so no two answers could be compared.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise KVTierError(f"Cannot load the model {name}: {str(error).splitlines()[0]}") from None
        self.model = model.to(self.device)
        if limit := getattr(model.config, "max_position_embeddings", None):
            document_tokens = min(document_tokens, limit - _QUESTION_ROOM_TOKENS)
        self._document = INTRODUCTION
        self.document_tokens = self._count(self._document)
        for line in log_lines():
            if self.document_tokens >= document_tokens:
                break
            self._document += line
            self.document_tokens += self._count(line)

    def prompt(self, question: str) -> torch.Tensor:
        text = f"{self._document}\nQuestion: {question}"
        if self._tokenizer.chat_template:
            turn = [{"role": "user", "content": text}]
            text = self._tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        else:
            text += "\nAnswer:"
        return torch.tensor([self._tokenizer.encode(text, add_special_tokens=False)], device=self.device)

    def warm_up(self) -> None:
        """Run the model once without a cache and once with, so that no timed answer pays for first use."""
        prompt = self.prompt("")[:, :96]
        self.answer_from_memory(prompt, self.answer_and_cache(self.model.generate, prompt, max_new_tokens=2)[1], 64)

    def answer(self, generate: Callable[..., Any], prompt: torch.Tensor, **options: Any) -> DemoAnswer:
        return self.answer_and_cache(generate, prompt, **options)[0]

    def answer_and_cache(
        self, generate: Callable[..., Any], prompt: torch.Tensor, **options: Any
    ) -> tuple[DemoAnswer, Any]:
        stopwatch = _Stopwatch()
        output = generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            streamer=stopwatch,
            output_logits=True,
            return_dict_in_generate=True,
            **{"max_new_tokens": _ANSWER_TOKENS} | options,
        )
        tokens = output.sequences[0, prompt.shape[1] :].cpu()
        digest = sha256(tokens.numpy().tobytes() + torch.cat(output.logits).float().cpu().numpy().tobytes())
        text = " ".join(self._tokenizer.decode(tokens, skip_special_tokens=True).split())
        load_ms, ttft_ms = (1000 * (time_s - stopwatch.times_s[0]) for time_s in stopwatch.times_s[1:3])
        return DemoAnswer(text, load_ms, ttft_ms, digest.hexdigest()), output.cache

    def answer_from_memory(self, prompt: torch.Tensor, computed: Any, tokens: int) -> DemoAnswer:
        """Answer from the first `tokens` of `computed`, a KV cache that never left the model's memory."""
        past = transformers.DynamicCache(config=self.model.config)
        for number, layer in enumerate(computed.layers if tokens else ()):
            past.update(layer.keys[:, :, :tokens], layer.values[:, :, :tokens], number)
        return self.answer(self.model.generate, prompt, cache=past)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))
