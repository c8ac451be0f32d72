from workbench.app.builds import chosen_phases, open_build
from workbench.app.cli.options import Build, NameFilter, Output, Phase, Unfold
from workbench.app.cli.output import OutputFormat, print_table
from workbench.app.measured import measured_seconds
from workbench.app.name_filter import matching
from workbench.app.reports.columns import op_columns
from workbench.app.table import Table


def command(
    build: Build,
    phase: Phase = None,
    name: NameFilter = "",
    unfold: Unfold = False,
    output: Output = OutputFormat.TEXT,
) -> None:
    """List the kernels, with their five counters and their places on the roofline."""
    result, measured = open_build(build), measured_seconds(build)
    phases = chosen_phases(result, phase)
    kernels = [kernel for kernel in matching(result.kernels, name) if kernel.phase in phases]
    caption = "Counters are exact; time is modelled by the roofline."
    caption += " The last four columns are measured." if measured else ""
    print_table(Table(op_columns(measured), kernels, caption), output, not unfold)
