from pathlib import Path
from typing import Annotated, Any

from typer import Option

from workbench.app.builds import chosen_phases
from workbench.app.cli import options
from workbench.app.cli.output import OutputFormat, print_table, print_text, tell
from workbench.app.cli.progress import ProgressDisplay
from workbench.core.formats import parse_format
from workbench.core.targets import load_target


def _axis(name: str, metavar: str, what: str) -> Any:
    return Option(name, metavar=f"{metavar},...", help=what, rich_help_panel="Lists")


def command(
    model: options.Model,
    target: Annotated[list[str] | None, _axis("--target", "NAME|FILE", "Targets.")] = None,
    batch: Annotated[list[str] | None, _axis("--batch", "N", "Batch sizes.")] = None,
    context: Annotated[list[str] | None, _axis("--context", "N", "Contexts.")] = None,
    weight_format: Annotated[list[str] | None, _axis("--weight-format", "F", "Of weights.")] = None,
    kv_format: Annotated[list[str] | None, _axis("--kv-format", "F", "Of the KV cache.")] = None,
    activation_format: Annotated[
        list[str] | None, _axis("--activation-format", "F", "Of activations.")
    ] = None,
    fields: Annotated[
        list[str] | None, _axis("--set", "KEY=V", "A target field, as in memory.bandwidth=1TB/s.")
    ] = None,
    prefill: options.Prefill = None,
    layers: options.Layers = None,
    part: options.Part = "all",
    images: options.Images = None,
    image_size: options.ImageSize = None,
    page_size: options.PageSize = None,
    encode: options.Encode = None,
    phase: Annotated[
        str | None, Option("--phase", metavar="P", help="The phase to time; the last by default.")
    ] = None,
    jobs: Annotated[int | None, Option(metavar="N", min=1, max=256, help="Processes.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")
    ] = None,
    file: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Also save as .csv or .parquet.")
    ] = None,
    output: options.Output = OutputFormat.TEXT,
) -> None:
    """Compile every combination, and mark the best trades of memory for time. Resumes by itself."""
    with ProgressDisplay("Loading the compiler") as progress:
        from workbench.app.sweep import grid, report
        from workbench.app.sweep.execution import Job, executor, run_sweep
        from workbench.compiler import compile_model

        if file:
            report.check_file(file)
        targets = {
            name: load_target(name) for name in grid.items(target) or [options.DEFAULT_TARGET]
        }
        formats = {
            "weight_format": weight_format,
            "kv_format": kv_format,
            "activation_format": activation_format,
        }
        points = grid.points(
            {
                "target": list(targets),
                **grid.target_fields(fields, targets.values()),
                "batch": grid.whole_numbers("--batch", batch),
                "context": grid.whole_numbers("--context", context),
                **{k: [parse_format(f).name for f in grid.items(v)] for k, v in formats.items()},
            }
        )
        # This compile fills the graph cache, so that no worker has to import torch.
        base = compile_model(
            model,
            prefill=prefill,
            layers=layers,
            part=part,
            images=images,
            image_size=image_size,
            page_size=page_size,
            weight_format=points[0].get("weight_format"),
            encode=encode or (),
            progress=progress,
        )
        job = Job(base, targets, chosen_phases(base, phase)[-1])
        with executor(scheduler, jobs) as pool:
            rows = grid.with_pareto_front(run_sweep(job, points, pool, progress))
    table = report.table(rows)
    print_table(table, output)
    if output is OutputFormat.TEXT:
        print_text(f"\n{report.plot(rows)}")
    if file:
        report.write(table, file)
        tell(f"saved {file}")
