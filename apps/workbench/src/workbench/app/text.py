"""Making any text safe to show, and measuring it in terminal cells."""

import re
from unicodedata import combining, east_asian_width

_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def plain(text: str) -> str:
    """The text with control characters written out, so that a terminal acts on none of them."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def markdown_text(text: str) -> str:
    """The text with nothing left that Markdown would format, and no @ that mentions anyone."""
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", plain(text)).replace("@", "@&#8203;")


def cell_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (east_asian_width(each) in "WF") for each in text if not combining(each))


def show_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def show_share(share: float) -> str:
    return f"{share:.1%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
