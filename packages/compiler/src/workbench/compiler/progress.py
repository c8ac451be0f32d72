"""How the compiler tells its caller what it is doing."""

from collections.abc import Callable

Progress = Callable[[str, float | None], None]
"""Takes what is being done, and the share of it that is done where that is known."""


def silent(what: str, share: float | None) -> None:
    """Reports nothing."""
