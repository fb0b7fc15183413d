"""Paths as people write them. No error quotes one, since a `key_file` may be the key itself, given by mistake."""

import os
import re
from urllib.parse import unquote

from kvtier.settings.quoting import shortened

_MAX_CHARACTERS = 4095
_VARIABLE = re.compile(r"(?<! )\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/)[^?#]*)", re.IGNORECASE)
_NO_PATH = ("none", "null", "nil", "undefined", "true", "false", "yes", "no", "on", "off")
_ONE_PLACE = 'looks like several places in one text. Name one, or for ssd.path write a list: ["/one/kv", "/other/kv"]'
_ELSEWHERE = "is not on this machine. Write a plain path, or file:///path"

_NEVER = {
    r"^[A-Za-z][\w+.-]*:[/\\]|^(?i:file):|^\\\\": _ELSEWHERE,
    r"[,;:|\s](?:~|\.\.?)?/": _ONE_PLACE,
    r"^(?:\./+)*~": "starts with a ~ that leads to no home here. Write the path in full",
    r"\$[{(]": "has a variable that cannot be filled in. Write it as $NAME or ${NAME}",
}
_UNLESS_IT_EXISTS = {
    r",|;(?! )|^\[|^[^/]*:[A-Za-z]": _ONE_PLACE,
    r"^[\"'`\u2018\u201c]|[\"'`\u2019\u201d]$": "has quotation marks in it. Leave them out",
    r"\{[^/]*\}|<[^/]*>|%[A-Za-z(]|(?<! )\$[\w$]": "has a placeholder that is not filled in. Ranks share one path",
    r"[*?]|\[[0-9]+-[0-9]+\]": "has a wildcard. Name one place",
    r"\s#|[\x00-\x1f\u200b\u2060\ufeff]": "has a comment or an invisible character in it. Leave that out",
    r"^--|^[^/]*[=(](?=/)": "has other text before the path. Give the path alone",
    r"^(?:localhost|[0-9]+(?:\.[0-9]+){3}):[0-9]+$": _ELSEWHERE,
    r"(?i):[0-9.]+[kmgtp]i?b?$": "has a size after it. Give that as the capacity",
}


def parse_path(value: str | os.PathLike[str], what: str) -> str:
    """Return the place that was meant, with a file: URI, ~ and $NAME resolved. Parsing that again changes nothing.

    What would be made somewhere else than its writer expects is refused, such as a list or a template.
    """
    text = os.fsdecode(value).strip()
    if not text or text.lower() in _NO_PATH or "\0" in text:
        raise ValueError(f"must name {what}")
    _check_length(text)
    text = _VARIABLE.sub(_fill_in, text).strip()
    if uri := _FILE_URI.fullmatch(text):
        text = unquote(uri[1], errors="surrogateescape")
    _check_length(text := os.path.expanduser(text))
    for pattern, problem in _NEVER.items():
        if re.search(pattern, text):
            raise ValueError(problem)
    for pattern, problem in _UNLESS_IT_EXISTS.items():
        if not all(map(_exists, re.finditer(pattern, text))):
            raise ValueError(f"{problem}. If that really is its name, create it first")
    return text


def _fill_in(match: re.Match[str]) -> str:
    if value := os.environ.get(name := match[1] or match[2], "").strip():
        return value
    if match[1] and _exists(match):
        return match[0]
    raise ValueError(f"uses the variable {shortened(name, 60)}, which is not set or is blank")


def _exists(match: re.Match[str]) -> bool:
    """Whether the file or directory whose name has this match in it is there."""
    end = match.string.find("/", match.end())
    return os.path.lexists(match.string if end < 0 else match.string[:end])


def _check_length(text: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"is longer than the {_MAX_CHARACTERS} characters that a path may have")
