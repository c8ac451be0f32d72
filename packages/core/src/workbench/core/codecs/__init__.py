"""Codecs: between arrays of values and the bytes of a stored form.

Only a scaled format imports numba, and only a dtype that NumPy lacks imports ml_dtypes.
"""

from workbench.core.codecs.order import arrange, unarrange
from workbench.core.codecs.parts import Parts, dequantize, quantize
from workbench.core.codecs.rows import store_rows
from workbench.core.codecs.sections import pack, unpack
from workbench.core.codecs.tensors import Encoded, decode, encode, fetch, store

__all__ = [
    "Encoded",
    "Parts",
    "arrange",
    "decode",
    "dequantize",
    "encode",
    "fetch",
    "pack",
    "quantize",
    "store",
    "store_rows",
    "unarrange",
    "unpack",
]
