"""The device that a finished build is placed on: its own target or another, at any capacity."""

from typing import Annotated

from typer import Option

from workbench.core.result import CompileResult
from workbench.core.target import Target
from workbench.core.targets import load_target, with_field

Capacity = Annotated[
    str | None,
    Option("--capacity", metavar="SIZE", help="Device memory, such as 512M, for the target's own."),
]


def chosen_board(result: CompileResult, target: str | None, capacity: str | None) -> Target:
    board = load_target(target or result.target)
    return board if capacity is None else with_field(board, "memory.capacity", capacity)
