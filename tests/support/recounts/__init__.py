"""A second count of each op, by plain loops. It shares no code with the manifest's formulas.

Every module here is loaded. A function marked `@recounts("op")` takes a call's arguments as
attributes, defaults filled in, and returns a `Tally`.
"""

from dataclasses import dataclass, field
from importlib import import_module
from math import prod
from pkgutil import iter_modules
from types import SimpleNamespace

import torch

RECOUNTS = {}


@dataclass
class Tally:
    """FLOPs, and the elements touched in each tensor that is not simply read or written whole."""

    flops: int = 0
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)


def recounts(name):
    return lambda function: RECOUNTS.setdefault(name, function)


def recount(entry, args):
    """FLOPs (None where the op has no loop), then constant, other and written bytes."""
    args = {spec.name: None for spec in entry.inputs} | dict(args)
    args = {spec.name: spec.default for spec in entry.options} | args
    loop = RECOUNTS.get(entry.name)
    tally = loop(SimpleNamespace(**args)) if loop else Tally(None)

    def size(name, tensor, touched):
        return touched.get(name, prod(tensor.shape)) * getattr(torch, tensor.dtype).itemsize

    given = [(spec, args[spec.name]) for spec in entry.inputs if args[spec.name] is not None]
    written = [(spec.name, tensor) for spec, tensor in given if spec.written]
    written += entry.bind(args).outputs.items()
    return (
        tally.flops,
        sum(size(spec.name, tensor, tally.reads) for spec, tensor in given if spec.constant),
        sum(size(spec.name, tensor, tally.reads) for spec, tensor in given if not spec.constant),
        sum(size(name, tensor, tally.writes) for name, tensor in written),
    )


for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
