from pathlib import Path
from typing import Annotated

from typer import Option

from workbench.app.cli.options import Build
from workbench.app.cli.output import tell, warn
from workbench.app.cli.progress import ProgressDisplay
from workbench.compiler.export import EXPORTS, export
from workbench.core.errors import WorkbenchError


def command(
    build: Build,
    to: Annotated[
        str,
        Option(
            "--to",
            metavar="|".join(EXPORTS),
            help="The kind of export.",
            autocompletion=lambda: list(EXPORTS),
        ),
    ],
    path: Annotated[
        Path,
        Option("--output", "-o", metavar="PATH", help="A folder; for arena-mlir, a file."),
    ],
) -> None:
    """Write a build for PLENA, for an MLIR compiler such as IREE, or as Parquet tables."""
    with ProgressDisplay("Exporting"):
        try:
            warnings = export(build, to, path)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            # Opening a build checks its map, but not its steps against their ops.
            raise WorkbenchError(
                f"cannot export {build}: its program does not hold together "
                f"({type(error).__name__}: {str(error)[:200]}); compile it again"
            ) from error
    warn(warnings)
    tell(f"saved {path}")
