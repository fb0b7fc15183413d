"""Whether an answer from cached KV is the answer that a recompute gave.

On a GPU the same prompt gives slightly different logits in another batch, or after another split into prefills. Where
two tokens nearly tie, greedy decoding then takes the other one, and all that follows differs for good reason. So
answers are compared by their logprobs, up to and including the first token at which they part.
"""

from kvtier.tools.gate.results import Answer, Token


def logprob_gap(reference: Answer, answer: Answer) -> float | None:
    """Return the least noise, in nats, that would explain the answer. None if there are no logprobs to go by."""
    if not reference.tokens or not answer.tokens:
        return None
    gap = 0.0
    for expected, got in zip(reference.tokens, answer.tokens, strict=False):
        if got.text != expected.text:
            if not (expected.top and got.top):
                return None
            return max(gap, _shift(got, expected), _shift(expected, got))
        gap = max(gap, abs(got.logprob - expected.logprob))
    return gap if len(reference.tokens) == len(answer.tokens) else None


def is_right(reference: Answer, answer: Answer, tolerance: float) -> bool:
    gap = logprob_gap(reference, answer)
    return answer.text == reference.text if gap is None else gap <= tolerance


def _shift(chosen: Token, other: Token) -> float:
    """How far the chosen token's logprob is from what the other answer gave it."""
    if chosen.text in other.top:
        return abs(chosen.logprob - other.top[chosen.text])
    return abs(chosen.logprob - min(other.top.values()))  # it was no likelier than the last one listed
