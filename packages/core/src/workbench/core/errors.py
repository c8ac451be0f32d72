"""The one error that bad input raises."""

from collections.abc import Iterable


class WorkbenchError(Exception):
    """Bad input. The message names the input, the cause and the way out."""


def require(what: str, *modules: str) -> None:
    """Refuse where an optional library is absent. Our own names are on no index, so name none."""
    from importlib.util import find_spec

    if missing := [name for name in modules if find_spec(name) is None]:
        names = " ".join("pillow" if name == "PIL" else name for name in missing)
        raise WorkbenchError(f"{what} needs {names.replace(' ', ', ')}; run 'pip install {names}'")


def unknown(kind: str, name: str, known: Iterable[str], way_out: str = "") -> WorkbenchError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    from difflib import get_close_matches

    by_folded = {choice.casefold(): choice for choice in known}
    near = get_close_matches(name.casefold()[:100], by_folded, n=1)
    message = f"unknown {kind} {name[:100]!r}"
    if near:
        message += f"; did you mean {by_folded[near[0]]!r}?"
    return WorkbenchError(f"{message} ({way_out or 'known: ' + ', '.join(by_folded.values())})")
