"""The one error that bad input raises."""

from collections.abc import Iterable


class WorkbenchError(Exception):
    """Bad input. The message names the input, the cause and the way out."""


def unknown(kind: str, name: str, known: Iterable[str], way_out: str = "") -> WorkbenchError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    from difflib import get_close_matches

    by_folded = {choice.casefold(): choice for choice in known}
    near = get_close_matches(name.casefold()[:100], by_folded, n=1)
    message = f"unknown {kind} {name[:100]!r}"
    if near:
        message += f"; did you mean {by_folded[near[0]]!r}?"
    return WorkbenchError(f"{message} ({way_out or 'known: ' + ', '.join(by_folded.values())})")
