"""Pricing every workload of the manifest, in a fresh process."""

import subprocess
import sys

from .figures import Figure

_SCRIPT = """
from time import perf_counter
import workbench.core

start = perf_counter()
import workbench.manifest.aten
from workbench.manifest import entries

table = entries()
loaded = perf_counter()
for op in table:
    for workload in op.workloads:
        op.roofline(workload.args)
print(loaded - start, perf_counter() - start)
"""


def run() -> list[Figure]:
    outputs = [subprocess.check_output([sys.executable, "-c", _SCRIPT]) for _ in range(5)]
    loading, pricing = map(min, zip(*(map(float, text.split()) for text in outputs), strict=True))
    return [
        Figure("loading every entry and ATen rule", 1000 * loading, "ms"),
        Figure("loading, then making and pricing every workload", pricing, "s", at_most=1),
    ]
