"""The points of a sweep, and the row that each one gives."""

import re
from collections.abc import Iterable, Sequence
from itertools import product
from math import inf, prod
from typing import Any

from workbench.compiler.pipeline import recompile_phase
from workbench.core.errors import WorkbenchError
from workbench.core.result import CompileResult
from workbench.core.target import Target
from workbench.core.targets import with_field

MAX_POINTS = 100_000
SETTINGS = ("batch", "context", "weight_format", "kv_format", "activation_format")
FIGURES = ("bytes", "fits", "phase", "seconds", "tokens_per_second", "error")
Point = dict[str, Any]
"""A target's name, some of SETTINGS, and target fields by dotted key."""
Row = dict[str, Any]

_LIST_COMMA = re.compile(r",(?!\s*\w+\s*=)")
"""A comma before `key=` goes on with a format's parameters."""


def items(given: Iterable[str] | None) -> list[str]:
    """The values of a flag that may be repeated, or hold a list, or both."""
    listed = (item.strip() for text in given or () for item in _LIST_COMMA.split(text))
    return list(dict.fromkeys(filter(None, listed)))


def whole_numbers(flag: str, given: Iterable[str] | None) -> list[int]:
    for item in (values := items(given)):
        if not re.fullmatch(r"[1-9]\d{0,17}", item, re.ASCII):
            raise WorkbenchError(
                f"{flag} takes whole numbers from 1 up, as in 1,8,32; not {item!r}"
            )
    return list(map(int, values))


def target_fields(rules: Iterable[str] | None, targets: Iterable[Target]) -> dict[str, list[str]]:
    """Read `--set KEY=A,B`. A key or value that no target file could hold is refused now."""
    fields: dict[str, list[str]] = {}
    for rule in rules or ():
        key, _, values = (part.strip() for part in rule.partition("="))
        if "." not in key or not items([values]):
            raise WorkbenchError(f"--set {rule!r} must be like memory.bandwidth=1TB/s,2TB/s")
        fields[key] = list(dict.fromkeys([*fields.get(key, ()), *items([values])]))
    for target, (key, listed) in product(targets, fields.items()):
        for value in listed[:1000]:
            with_field(target, key, value)
    return fields


def points(axes: dict[str, Sequence[Any]]) -> list[Point]:
    """Every combination. An axis with no values is left to its default."""
    given = {key: values for key, values in axes.items() if values}
    if (count := prod(map(len, given.values()))) > MAX_POINTS:
        raise WorkbenchError(
            f"the sweep has {count:,} points, over the limit of {MAX_POINTS:,}; shorten its lists"
        )
    return [dict(zip(given, values, strict=True)) for values in product(*given.values())]


def evaluate(model: CompileResult, target: Target, phase: str, point: Point) -> Row:
    """Compile `model` again at one point. A point that fails is a row with an `error`."""
    row: Row = {"target": None, **dict.fromkeys(SETTINGS), **point, **dict.fromkeys(FIGURES)}
    settings = {key: point[key] for key in SETTINGS if key in point}
    try:
        for key in (key for key in point if "." in key):
            target = with_field(target, key, point[key])
        result = recompile_phase(model, target, phase, **settings)
        if not result.phases:
            raise WorkbenchError(result.warnings[0])
    except WorkbenchError as error:
        return row | {"error": str(error)}
    timed = result.phases[0]
    seconds = result.phase_totals(timed.name).seconds
    return row | {
        **{key: getattr(result.settings, key) for key in SETTINGS},
        "bytes": result.total_bytes,
        "fits": result.fits,
        "phase": timed.name,
        "seconds": seconds,
        "tokens_per_second": result.settings.batch * timed.tokens / seconds if seconds else None,
    }


def with_pareto_front(rows: Sequence[Row]) -> list[Row]:
    """Mark the rows that no other beats in bytes or seconds without losing in the other."""
    front, fastest = set(), inf
    for size, seconds in sorted({(r["bytes"], r["seconds"]) for r in rows if not r["error"]}):
        if seconds < fastest:
            front.add((size, seconds))
            fastest = seconds
    return [row | {"pareto": (row["bytes"], row["seconds"]) in front} for row in rows]
