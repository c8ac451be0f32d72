"""Functions that several ops share, in the operations that StableHLO has."""

from math import pi, sqrt

from workbench.compiler.export.stablehlo.tensors import clamp, reduce, where
from workbench.compiler.export.stablehlo.value import Value

_ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def erf(x: Value) -> Value:
    """Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * _ERF_SERIES[0]
    for coefficient in _ERF_SERIES[1:]:
        series = (series + coefficient) * t
    magnitude = 1 - series * (-x * x).apply("exponential")
    return where(x < 0, -magnitude, magnitude)


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (sqrt(2 / pi) * (x + 0.044715 * x * x * x)).apply("tanh"))
    return 0.5 * x * (1 + erf(x * sqrt(0.5)))


def silu(x: Value) -> Value:
    return x * x.apply("logistic")


def softplus(x: Value) -> Value:
    return clamp(x, 0) + (-abs(x)).apply("exponential").apply("log_plus_one")


def softmax(x: Value, dim: int) -> Value:
    powers = (x - reduce("maximum", x, dim)).apply("exponential")
    return powers / reduce("add", powers, dim)
