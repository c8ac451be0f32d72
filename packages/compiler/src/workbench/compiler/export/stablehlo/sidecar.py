"""`model.json`: what a driver needs to know of a StableHLO export."""

from msgspec import Struct

from workbench.compiler.export.stablehlo.decoding import Parameter
from workbench.core.layout import Shape, WeightForm

FORMAT = "workbench-stablehlo"
FORMAT_VERSION = 1


class Argument(Struct, frozen=True):
    name: str
    shape: Shape
    dtype: str


class Signature(Struct, frozen=True):
    """A function takes its inputs and gives its outputs, each followed by its stores."""

    tokens: int
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    stores: tuple[Argument, ...]


class Weight(Struct, frozen=True):
    shape: Shape
    form: WeightForm
    parameters: dict[str, Parameter]


class Sidecar(Struct, frozen=True, kw_only=True):
    """`archive` is absent for a build without weights, and `context` for one without a cache."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    model: str
    target: str
    batch: int
    context: int | None = None
    scope: str
    archive: str | None = None
    functions: dict[str, Signature]
    weights: dict[str, Weight]
