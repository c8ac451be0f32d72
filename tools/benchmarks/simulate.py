"""The simulator: its speed from a cold start, and its distance from DRAMsim3 and SCALE-Sim."""

import csv
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tools.benchmarks.figures import Figure

from workbench.compiler import compile_model
from workbench.simulator import dram_bandwidth, gemm_cycles

REFERENCE = Path(__file__).parents[3] / "shared" / "reference"
COLD_START = """
import sys, time
start = time.perf_counter()
from workbench.core import load
from workbench.simulator import simulate
simulate(load(sys.argv[1]), int(sys.argv[2]))
print(time.perf_counter() - start)
"""


def cold_seconds(build: Path, new_tokens: int) -> float:
    """Importing, opening and simulating, in a new process: the best of three."""
    command = [sys.executable, "-c", COLD_START, str(build), str(new_tokens)]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def speed(target: str) -> list[Figure]:
    with TemporaryDirectory() as folder:
        build = compile_model("llama-3.1-8b", target, context=131072).save(folder)
        short, long = cold_seconds(build, 1000), cold_seconds(build, 100_000)
    return [
        Figure(f"llama-3.1-8b on {target}: 1,000 new tokens", short, "s", at_most=1),
        Figure(f"llama-3.1-8b on {target}: 100,000 over 1,000", long / short, "×", at_most=1.5),
    ]


def rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((REFERENCE / name).read_text().splitlines()))


def accuracy() -> list[Figure]:
    dram, array = [], []
    for row in rows("dram/bandwidth.csv"):
        stride = int(row["stride_bytes"]) if row["stride_bytes"] else None
        pattern = (int(row["run_bytes"]), stride, float(row["write_fraction"]))
        ours = dram_bandwidth(row["device"], *pattern)
        dram.append(100 * abs(ours / float(row["bytes_per_second"]) - 1))
    for row in rows("systolic/cycles.csv"):
        sizes = (int(row[name]) for name in ("m", "n", "k", "rows", "cols"))
        array.append(100 * abs(gemm_cycles(*sizes, row["dataflow"]) / int(row["cycles"]) - 1))
    close = 100 * sum(error <= 25 for error in dram) / len(dram)
    return [
        Figure(f"DRAMsim3, {len(dram)} patterns: median error", median(dram), "%", at_most=10),
        Figure("DRAMsim3: patterns within 25%", close, "%", at_least=90),
        Figure(f"SCALE-Sim, {len(array)} products: largest error", max(array), "%", at_most=2),
    ]


def run() -> list[Figure]:
    if not REFERENCE.is_dir():
        raise SystemExit("the simulator benchmark needs ../shared/reference")
    return [*speed("h200"), *speed("plena"), *accuracy()]
