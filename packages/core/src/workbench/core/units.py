"""Reading and printing quantities: bytes are binary, rates are decimal."""

import re
from fractions import Fraction

from workbench.core.errors import WorkbenchError

_QUANTITY = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e[+-]?\d{1,2})?)\s*([a-zµ/]*)", re.ASCII)
_PREFIXES = "kmgtp"
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate(_PREFIXES)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_RATE_UNITS = {
    prefix + suffix: 1000**power
    for power, prefix in enumerate(("", *_PREFIXES))
    for suffix in ("", "b/s", "flop/s", "flops", "op/s", "ops", "hz")
} | {f"{prefix}ib/s": 1024 ** (power + 1) for power, prefix in enumerate(_PREFIXES)}
_TIME_UNITS = {"": Fraction(1), "s": Fraction(1), "µs": Fraction(1, 10**6)} | {
    unit: Fraction(1, 1000 ** (power + 1)) for power, unit in enumerate(("ms", "us", "ns"))
}


def _parse(text: str, units: dict[str, int] | dict[str, Fraction], example: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if match is None or match[2] not in units:
        raise WorkbenchError(f"cannot read {text[:60]!r} as {example}")
    return Fraction(match[1]) * units[match[2]]


def parse_bytes(text: str) -> int:
    """`512M` and `512MiB` are binary, `512MB` is decimal, and a bare number is bytes."""
    return int(_parse(text, _BYTE_UNITS, "a size; write it like 4096, 256MiB or 80GB"))


def parse_rate(text: str) -> float:
    """A rate per second, such as `4.8TB/s`, `989.5 TFLOP/s`, `1GHz` or `2e12`."""
    return float(_parse(text, _RATE_UNITS, "a rate; write it like 4.8TB/s or 2e12"))


def parse_seconds(text: str) -> float:
    """A time, such as `5us`, `1.5ms` or `0.2`."""
    return float(_parse(text, _TIME_UNITS, "a time; write it like 5us, 1.5ms or 0.2"))


def _scaled(value: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(value) >= base and power < len(units) - 1:
        value, power = value / base, power + 1
    whole = power == 0 and value == int(value)
    return f"{value:.{0 if whole else 2}f} {units[power]}".rstrip()


def show_bytes(size_bytes: float) -> str:
    return _scaled(size_bytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def show_count(count: float, unit: str = "") -> str:
    """A count or rate with a decimal prefix: `show_count(4.8e12, "B/s")` is `4.80 TB/s`."""
    return _scaled(count, 1000, tuple(prefix + unit for prefix in ("", *"kMGTPE")))


def show_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s")) if seconds else "0 s"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
