"""A sweep's table, its plot, and its files."""

from collections.abc import Sequence
from math import log
from pathlib import Path

from workbench.app.sweep.grid import Row
from workbench.app.table import Column, Table, number
from workbench.core.errors import WorkbenchError
from workbench.core.files import replacing_file
from workbench.core.units import show_bytes, show_seconds

_WIDTH, _HEIGHT = 60, 14
_MARKS = {"over": "×", "fits": "·", "front": "●"}
FILE_SUFFIXES = (".csv", ".parquet")


def table(rows: Sequence[Row]) -> Table:
    def yes(holds: bool) -> str:
        return "yes" if holds else "no"

    columns = [
        Column("target", "target"),
        *(Column(key, key) for key in rows[0] if "." in key),
        number("batch", "batch"),
        number("context", "context"),
        Column("weight_format", "weights"),
        Column("kv_format", "kv"),
        Column("activation_format", "activations"),
        number("bytes", "memory", show_bytes),
        Column("fits", "fits", yes),
        Column("phase", "phase"),
        number("seconds", "time", show_seconds),
        number("tokens_per_second", "tokens/s", "{:,.0f}".format),
        Column("pareto", "front", lambda is_on: _MARKS["front"] * is_on),
        Column("error", "error" if any(row["error"] for row in rows) else None),
    ]
    return Table(columns, rows, "Memory is exact; time is modelled by the roofline.")


def plot(rows: Sequence[Row]) -> str:
    """Time against memory, both on log scales. Where points share a cell, the better one shows."""
    good = [row for row in rows if not row["error"] and row["seconds"] and row["bytes"]]
    if not good:
        return ""
    sizes, times = ([row[key] for row in good] for key in ("bytes", "seconds"))

    def cell(value: float, values: list[float], cells: int) -> int:
        low, high = min(values), max(values)
        return round(log(value / low) / log(high / low) * (cells - 1)) if high > low else 0

    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    spans = [min(sizes), max(sizes)], [min(times), max(times)]
    for row in sorted(good, key=lambda row: (row["pareto"], row["fits"])):
        mark = _MARKS["front" if row["pareto"] else "fits" if row["fits"] else "over"]
        grid[cell(row["seconds"], spans[1], _HEIGHT)][cell(row["bytes"], spans[0], _WIDTH)] = mark
    labels = {0: show_seconds(min(times)), _HEIGHT - 1: show_seconds(max(times))}
    lines = [f"{labels.get(y, ''):>10} │{''.join(grid[y])}".rstrip() for y in range(_HEIGHT)][::-1]
    ends = f"{show_bytes(min(sizes)):<{_WIDTH // 2}}{show_bytes(max(sizes)):>{_WIDTH // 2}}"
    legend = "● Pareto front   · fits   × does not fit   (log scales)"
    return "\n".join([*lines, f"{'':>10} └{'─' * _WIDTH}", f"{'':>12}{ends}", f"{'':>12}{legend}"])


def check_file(path: Path) -> None:
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise WorkbenchError(
            f"cannot tell what to write to {path}; end its name in .csv or .parquet"
        )


def write(rows: Table, path: Path) -> None:
    with replacing_file(path) as staging:
        if path.suffix.lower() == ".csv":
            staging.write_text(rows.csv() + "\n", encoding="utf-8")
        else:
            import polars

            frame = polars.DataFrame(rows.records(), infer_schema_length=None)
            frame.with_columns(polars.col("error").cast(polars.String)).write_parquet(staging)
