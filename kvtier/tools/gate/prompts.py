"""Generates prompts: a numeric tag, followed by words that are drawn from the seed.

Both servers get the same words, but each gets its own tag, which is new in every run. The tag comes first, so no prefix
cache can serve one side from the other's work or from an earlier run's, even if both URLs lead to one server or one
store.
"""

import hashlib
import random
import secrets
from dataclasses import dataclass, field

from kvtier.tools.gate.results import TokenSizing

_VOCABULARY = """
air animal answer area arm art baby back ball bank bed bird black blue boat body book box boy bread bridge brother
building business call car card case cat center chair change child church city class cloud coast cold color company
corn country course cup dark day deep door dream drive earth east edge energy evening eye face fact fall family farm
father field fire fish floor food foot forest form friend front fruit game garden girl glass gold grass green ground
group hair hand head heart heat hill history home horse hour house ice idea iron island job key king lake land law
leaf letter life light line list machine man map market metal milk mind minute money month moon morning mother mountain
music name nation night north note number ocean office oil order page paper park party path people picture piece place
plan plant point power price problem queen question rain red river road rock room root rule salt sand school sea season
seed shape ship shop side sign silver sister sky snow song sound south space spring square star station steel stone
store storm story street sugar summer sun table teacher team test time tool tower town trade train tree valley village
voice wall water wave week west wheel white wind window winter woman wood word work world year yellow young
"""
_WORDS = _VOCABULARY.split()
_TAG_DIGITS = 12  # a fixed number of digits makes about the same number of tokens in every tag
_QUOTED_WORDS = 10
_QUESTION_TOKENS = 16


def new_tag() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class Prompts:
    """A source of prompts of a wanted length. The same seed, tag and name always give the same prompt."""

    seed: int
    sizing: TokenSizing
    tag: str = field(default_factory=new_tag)

    def of_words(self, name: str, count: int) -> str:
        return f"{self._head(name)} {' '.join(self._words(name, count))}"

    def text(self, name: str, tokens: int) -> str:
        """Return a prompt of about `tokens` tokens, which shares no prefix with one of another name or tag."""
        return self.of_words(name, self._count(tokens))

    def question(self, document: int, tokens: int, name: str) -> str:
        """Return a document followed by a question, of about `tokens` tokens together.

        The question is the start of a quotation from the document, so that the answer depends on the document's KV.
        """
        title = f"document {document}"
        words = self._words(title, self._count(tokens - _QUESTION_TOKENS))
        start = random.Random(f"{self.seed} {title} {name}").randrange(max(len(words) * 3 // 4, 1))
        quoted = " ".join(words[start : start + _QUOTED_WORDS])
        return f"{self._head(title)} {' '.join(words)}\n\nOnce more: {quoted}"

    def _head(self, name: str) -> str:
        number = int.from_bytes(hashlib.sha256(f"{self.tag} {name}".encode()).digest()[:8])
        return f"{number % 10**_TAG_DIGITS:0{_TAG_DIGITS}}"

    def _words(self, name: str, count: int) -> list[str]:
        return random.Random(f"{self.seed} {name}").choices(_WORDS, k=count)

    def _count(self, tokens: int) -> int:
        return max(round((tokens - self.sizing.fixed_tokens) / self.sizing.tokens_per_word), 1)
