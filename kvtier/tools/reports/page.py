"""Builds an HTML page that needs no other file and runs no script.

No other module writes markup, and all text is escaped here.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

Tone = Literal["good", "bad", "doubtful", "muted"]

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5d9de }
div { overflow-x: auto }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #e8eaed }
figure { margin: 1.5rem 0 }
figcaption { color: #57606a }
img { max-width: 100% }
span { padding: .1em .5em; border-radius: .3em; font-weight: 600; white-space: nowrap }
.good { background: #d7f5dd; color: #0a5420 }
.bad { background: #ffdcd9; color: #8e1410 }
.doubtful { background: #fff0c2; color: #664a00 }
.muted { background: #e8eaed; color: #424a53 }
"""


@dataclass(frozen=True, slots=True)
class Badge:
    """A short coloured label, such as "pass"."""

    text: str
    tone: Tone


Text = str | Badge


class Page:
    """An HTML page, built from top to bottom."""

    def __init__(self, title: str) -> None:
        self._title, self._parts = escape(title), list[str]()

    def heading(self, *text: Text) -> None:
        self._parts.append(f"<h2>{_inline(*text)}</h2>")

    def paragraph(self, *text: Text) -> None:
        self._parts.append(f"<p>{_inline(*text)}</p>")

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[Text]]) -> None:
        """Add a table, unless it has no rows."""
        if body := "\n".join(_row("td", row) for row in rows):
            self._parts.append(f"<div><table>\n{_row('th', columns)}\n{body}\n</table></div>")

    def figure(self, svg: bytes, caption: str) -> None:
        # As an image, an SVG's ids and styles cannot clash with another's, and nothing in it can run.
        source, caption = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", escape(caption)
        self._parts.append(f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>')

    def html(self) -> str:
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
            f"<title>{self._title}</title><style>{_STYLE}</style>"
        )
        body = "\n".join([f"<h1>{self._title}</h1>", *self._parts])
        return f'<!doctype html>\n<html lang="en"><head>{head}</head>\n<body>\n{body}\n</body></html>\n'


def _row(tag: str, cells: Sequence[Text]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_inline(cell)}</{tag}>" for cell in cells) + "</tr>"


def _inline(*text: Text) -> str:
    return " ".join(
        f'<span class="{part.tone}">{escape(part.text)}</span>' if isinstance(part, Badge) else escape(part)
        for part in text
    )
