"""Dtypes, formats, layouts, targets, and the compile result with its file."""

from workbench.core.build import load
from workbench.core.dtypes import DTYPES, FLOAT8_DTYPES, DType, dtype, element_size_bytes
from workbench.core.errors import WorkbenchError
from workbench.core.formats import FORMATS, Format, parse_format
from workbench.core.layout import BlockOrder, Layout, WeightForm
from workbench.core.program import Buffer, Kernel
from workbench.core.result import CompileResult, Region
from workbench.core.target import Target
from workbench.core.targets import load_target
from workbench.core.views import TensorView

__all__ = [
    "DTYPES",
    "FLOAT8_DTYPES",
    "FORMATS",
    "BlockOrder",
    "Buffer",
    "CompileResult",
    "DType",
    "Format",
    "Kernel",
    "Layout",
    "Region",
    "Target",
    "TensorView",
    "WeightForm",
    "WorkbenchError",
    "dtype",
    "element_size_bytes",
    "load",
    "load_target",
    "parse_format",
]
