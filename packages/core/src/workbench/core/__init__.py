"""Dtypes, formats, codecs, layouts, targets, and the compile result with its file."""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from workbench.core.codecs import Encoded, decode, encode
else:

    def __getattr__(name: str) -> object:
        """The codecs need NumPy, which reading a build does not, so they load on first use."""
        if name not in ("Encoded", "decode", "encode"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from workbench.core import codecs

        return getattr(codecs, name)


__all__ = [
    "DTYPES",
    "FLOAT8_DTYPES",
    "FORMATS",
    "BlockOrder",
    "Buffer",
    "CompileResult",
    "DType",
    "Encoded",
    "Format",
    "Kernel",
    "Layout",
    "Region",
    "Target",
    "TensorView",
    "WeightForm",
    "WorkbenchError",
    "decode",
    "dtype",
    "element_size_bytes",
    "encode",
    "load",
    "load_target",
    "parse_format",
]
