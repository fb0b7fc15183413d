"""The manual's code, as its tests see it.

tests/test_docs.py checks all of it without running it, and tests/system/test_manual.py runs it. A block that cannot be
run says why on the line above it, and is then only checked:

    <!-- not run: it needs a GPU -->
"""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

import click

from kvtier.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^(?: *<!-- not run: (.+?) -->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str
    excuse: str | None

    def __str__(self):
        return f"{self.page}:{self.line}"

    def lines(self):
        """Return a shell block's commands, each on one line and without its comment."""
        joined = self.code.replace("\\\n", " ").splitlines()
        return [line for line in (re.sub(r"(^|\s+)#( .*)?$", "", line) for line in joined) if line]


def blocks_of(name, text):
    return [
        Block(name, text.count("\n", 0, found.start(2)) + 1, found[2], textwrap.dedent(found[3]), found[1])
        for found in _FENCE.finditer(text)
    ]


def blocks(*languages):
    found = [block for page in PAGES for block in blocks_of(str(page.relative_to(ROOT)), page.read_text())]
    return [block for block in found if block.language in languages or not languages]


def mentions(text):
    """Return the commands that a page names in its prose."""
    return re.findall(r"`((?:kvtier|make|pip|pytest|python|\.venv/bin/\w+) [^`]*)`", _FENCE.sub("", text))


def commands(line):
    """Split a line into the words of each program that it runs, also in a pipe or a substitution."""
    lexer = shlex.shlex(re.sub(r'"\$\(([^)]*)\)"', r"(\1)", line), posix=True, punctuation_chars="();|&")
    lexer.whitespace_split, found = True, [[]]
    for word in lexer:
        if not word.strip("();|&"):
            found.append([])
        elif found[-1] or not re.fullmatch(r"eval|[A-Z_]+=.*", word):
            found[-1].append(word)
    return [words for words in found if words]


def subcommand(words):
    """Return the command of kvtier's that these words name, and its arguments."""
    command, rest = main, words[1:]
    while isinstance(command, click.Group) and rest and not rest[0].startswith("-"):
        name, *rest = rest
        assert name in command.commands, f"kvtier has no command {name}"
        command = command.commands[name]
    return command, rest


def options(command):
    names = (name for param in command.params for name in param.opts + param.secondary_opts)
    own = {"--help", *(name for name in names if name.startswith("--"))}
    return own.union(*map(options, getattr(command, "commands", {}).values()))
