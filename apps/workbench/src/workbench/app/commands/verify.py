from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict, replace
from typer import Option

from workbench.app.builds import open_build
from workbench.app.cli import options
from workbench.app.cli.exit_code import ExitCode
from workbench.app.cli.output import OutputFormat, fields_text, print_record, warn
from workbench.app.cli.progress import ProgressDisplay
from workbench.app.table import Column, Table, number
from workbench.core.files import read_text
from workbench.simulator.accuracy import Accuracy, Thresholds, default_thresholds

if TYPE_CHECKING:
    from workbench.simulator.run.dump import Comparison

_MAX_TEXT_BYTES = 16 << 20


def _limit(what: str) -> Any:
    return Option(metavar="X", min=0, help=what, rich_help_panel="Thresholds")


def command(
    build: options.Build,
    model: Annotated[
        str | None,
        Option(
            "--model", metavar="MODEL", help="The checkpoint, if it was compiled from a folder."
        ),
    ] = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Your own text.")] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="Your own picture.")] = None,
    against: Annotated[
        Path | None, Option(metavar="DIR", help="Check a device's dump instead of the model.")
    ] = None,
    min_top1: Annotated[float | None, _limit("The least top-1 agreement, from 0 to 1.")] = None,
    max_kl: Annotated[float | None, _limit("The most KL divergence, in nats.")] = None,
    max_error: Annotated[float | None, _limit("The largest error in any logit.")] = None,
    atol: Annotated[float, _limit("With --against: the absolute tolerance.")] = 0.0,
    rtol: Annotated[float, _limit("With --against: the relative tolerance.")] = 0.0,
    ops: options.OpsFiles = None,
    output: options.Output = OutputFormat.TEXT,
) -> None:
    """Compare a run with transformers in fp32, or a dump with a run. Exits 1 where they differ."""
    limits = {"min_top1": min_top1, "max_kl": max_kl, "max_error": max_error}
    given = {name: limit for name, limit in limits.items() if limit is not None}
    thresholds = replace(default_thresholds(open_build(build)), **given)
    words = read_text(text, "text", _MAX_TEXT_BYTES) if text else None
    with ProgressDisplay("Loading the simulator") as progress:
        from workbench.simulator.run import Machine
        from workbench.simulator.run.dump import compare_dump
        from workbench.simulator.run.inputs import read_picture
        from workbench.simulator.run.verify import verify

        options.register_ops(ops)
        machine = Machine(build)
        if against:
            progress("Running the dump's passes")
            record, report = _dump_report(compare_dump(machine, against, atol, rtol))
        else:
            pixels = read_picture(image, machine) if image else None
            accuracy = verify(machine, model, words, pixels, progress)
            record, report = _accuracy_report(accuracy, thresholds)
    warn(f"{name} has changed since the compile" for name in machine.changed_weights)
    print_record(record, report, output)
    if not record["passed"]:
        raise typer.Exit(ExitCode.FAILED)


def _accuracy_report(accuracy: Accuracy, thresholds: Thresholds) -> tuple[dict[str, Any], str]:
    failures = thresholds.failures(accuracy)
    wrong = thresholds.first_wrong_layer(accuracy) if failures else None
    fields = [
        ("top-1 agreement", f"{accuracy.top1:.3f}"),
        ("KL divergence", f"{accuracy.kl:.3g} nats"),
        ("largest error", f"{accuracy.max_error:.3g}"),
        ("verdict", "FAILED: " + "; ".join(failures) if failures else "passed"),
        *([("first wrong layer", wrong)] if wrong else []),
    ]
    columns = (Column("name", "layer"), number("relative_error", "relative error", "{:.2e}".format))
    caption = f"Measured over {accuracy.positions:,} positions, against transformers in fp32."
    verdict = {"thresholds": thresholds, "first_wrong_layer": wrong, "passed": not failures}
    layers = Table(columns, accuracy.layers).text()
    return asdict(accuracy) | verdict, f"{layers}\n\n{fields_text(fields)}\n\n{caption}"


def _dump_report(comparison: "Comparison") -> tuple[dict[str, Any], str]:
    found = comparison.difference
    record = asdict(comparison) | {"passed": found is None}
    if found is None:
        return record, f"All {comparison.vectors:,} vectors agree."
    values = f"{list(found.element or ())}: expected {found.expected}, found {found.found}"
    fields = [
        ("kernel", f"{found.kernel} (pass {found.pass_number}, {found.phase})"),
        (found.direction, found.tensor),
        ("element", "none: the byte changes no value" if found.element is None else values),
        ("address", f"{found.address:#x} ({found.address})"),
    ]
    return record, f"FAILED at vector {comparison.vectors:,}:\n{fields_text(fields)}"
