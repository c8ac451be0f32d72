"""How a command ends."""

from enum import IntEnum


class ExitCode(IntEnum):
    """A command ends with `raise typer.Exit(ExitCode.FAILED)`; a WorkbenchError is BAD_INPUT."""

    DONE = 0
    FAILED = 1
    """A gate or a check did not hold."""
    BAD_INPUT = 2
    INTERRUPTED = 130
