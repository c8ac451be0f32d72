"""Run the named benchmarks, or all, and print one table. Exits 1 if a target is missed."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def benchmark_names() -> list[str]:
    """The modules here that define `run`, found without paying for their imports."""
    paths = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [path.stem for path in paths if "\ndef run(" in path.read_text(encoding="utf-8")]


def main() -> int:
    known = benchmark_names()
    parser = argparse.ArgumentParser(prog="python -m tools.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    names = parser.parse_args().names or known
    for name in names:
        if name not in known:
            parser.error(f"unknown benchmark {name!r} (known: {', '.join(known)})")

    measured = Column("measured", justify="right")
    table = Table("benchmark", "figure", measured, "unit", "target", "", box=None)
    all_met = True
    for name in names:
        print(f"running {name}", file=sys.stderr)
        for figure in import_module(f"tools.benchmarks.{name}").run():
            verdict = ("met" if figure.met else "MISSED") if figure.target else ""
            value = f"{figure.value:,.0f}" if figure.value >= 1000 else f"{figure.value:.4g}"
            table.add_row(
                *map(Text, (name, figure.what, value, figure.unit, figure.target, verdict))
            )
            all_met &= figure.met
    Console(width=None if sys.stdout.isatty() else 140).print(table)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
