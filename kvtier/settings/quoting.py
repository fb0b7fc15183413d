"""Showing what a user gave in an error, which stays short however large that is."""

import reprlib

_MAX_CHARACTERS = 60
_SHALLOW = reprlib.Repr()
_SHALLOW.maxlevel, _SHALLOW.maxstring = 1, _MAX_CHARACTERS


def quoted(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:  # `repr` refuses thousands of digits
        return "a number of over 38 digits"
    return shortened(_SHALLOW.repr(value), _MAX_CHARACTERS)


def shortened(text: str, max_characters: int = 240) -> str:
    """Leave out the middle, since a message often ends with a line number or the way out."""
    return (
        text if len(text) <= max_characters else f"{text[: max_characters // 2]}...{text[-max_characters // 2 + 3 :]}"
    )
