"""Some clients of a parcel service. They share a system prompt, each asks two questions, and one of them hangs up."""

from dataclasses import dataclass

SYSTEM = "You track parcels. " + " ".join(f"Depot {depot} shuts at {depot + 2} pm." for depot in range(1, 8))
PARCELS = [("Oslo", "books"), ("Lima", "tea"), ("Cairo", "shoes"), ("Delhi", "maps"), ("Quito", "seeds")]
# A question comes with the first words of its answer, which keeps so small a model to the point.
QUESTIONS = [("What is in the parcel?", "The parcel holds"), ("Where is the parcel going?", "It is going to")]
ANSWER_TOKENS = 20


@dataclass
class Client:
    name: str
    tokens: list[int]
    patience: int | None = None
    """After how many steps of the server it hangs up."""
    turn: int = 0

    def ask(self, tokenizer):
        """Return the next prompt, or None if the conversation is over."""
        if self.turn == len(QUESTIONS):
            return None
        text = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}".format(*QUESTIONS[self.turn])
        self.turn += 1
        return self.tokens + tokenizer.encode(text, add_special_tokens=False)


def clients(tokenizer):
    for city, goods in PARCELS:
        text = f"<|im_start|>system\n{SYSTEM} This parcel holds {goods} and is going to {city}."
        yield Client(city, tokenizer.encode(text, add_special_tokens=False), patience=8 if city == "Lima" else None)
