import gc
import os
import sys
from typing import Annotated

from typer import Argument

from workbench.app.cli.options import DEFAULT_TARGET, OpsFiles, Target
from workbench.core.errors import WorkbenchError

DEFAULT_MODEL = "smollm2-135m"
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
"""A build is many long-lived objects, which Python's default would scan again and again."""


def command(
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[BUILD|MODEL]...",
            help=f"Builds to open or models to compile; {DEFAULT_MODEL} by default. "
            "The last two are compared.",
        ),
    ] = None,
    target: Target = DEFAULT_TARGET,
    ops: OpsFiles = None,
) -> None:
    """Browse builds: the result, the HBM map and the roofline, side by side."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise WorkbenchError(
            "tui needs a terminal; in a script or a pipe, use 'workbench show', 'regions', "
            "'buffers', 'ops' and 'diff'"
        )
    os.environ.setdefault("TEXTUAL_FPS", "240")  # A frame waits for one tick of this clock.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from workbench.app.tui.app import WorkbenchApp

    app = WorkbenchApp(sources or [DEFAULT_MODEL], target, ops or ())
    if error := app.run():
        raise error
    if app.return_code:
        sys.exit(app.return_code)
