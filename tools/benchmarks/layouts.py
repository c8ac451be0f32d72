"""Layout A/B: one model through IREE, in plain and in a target's forms, data tiling off and on.

For another device: python -m tools.benchmarks.layouts --device vulkan
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace
from tools.benchmarks.figures import Figure, best_seconds

from workbench.compiler import compile_model
from workbench.compiler.export import export
from workbench.compiler.export.stablehlo.driver import CPU, Driver, compile_export
from workbench.core import load_target
from workbench.core.target import LayoutPreferences

TOKENS, ROUNDS = 64, 5
FP32 = {"weight_format": "fp32", "kv_format": "fp32", "activation_format": "fp32"}


def variants(
    root: Path, device: str, model: str, target: str, layers: int
) -> Iterator[tuple[str, Driver]]:
    chosen = load_target(target)
    for forms, board in (("plain", replace(chosen, layout=LayoutPreferences())), (target, chosen)):
        sizes = {"layers": layers, "context": 2 * TOKENS, "prefill": TOKENS}
        build = compile_model(model, board, with_weights=True, **sizes, **FP32).save(root / "build")
        export(build, "stablehlo", folder := root / f"{len(list(root.iterdir()))}")
        for tiling, flag in (("off", "false"), ("on", "true")):
            compiled = compile_export(folder, device, [f"--iree-opt-data-tiling={flag}"])
            yield f"{forms} forms, data tiling {tiling}", Driver(folder, device, compiled)


def run(
    device: str = CPU, model: str = "smollm2-135m", target: str = "adreno", layers: int = 4
) -> list[Figure]:
    """The variants take turns, so that other load falls on all alike."""
    figures = []
    with TemporaryDirectory() as root:
        drivers = dict(variants(Path(root), device, model, target, layers))
        for phase, tokens, position in (("prefill", range(TOKENS), 0), ("decode", [7], TOKENS)):
            passes = {name: partial(d.feed, phase, tokens, position) for name, d in drivers.items()}
            first, *others = (each() for each in passes.values())
            gap = max(np.abs(logits - first).max() for logits in others) / np.abs(first).max()
            figures.append(Figure(f"{phase}: largest gap between outputs", gap, at_most=1e-4))
            rounds = [[best_seconds(each, 3) for each in passes.values()] for _ in range(ROUNDS)]
            for name, seconds in zip(passes, np.min(rounds, axis=0), strict=True):
                figures.append(Figure(f"{phase}: {name}", seconds * 1e3, "ms"))
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--device", help=f"an IREE device, such as vulkan; {CPU} by default")
    parser.add_argument("--model", help="a text model that has weights")
    parser.add_argument("--target", help="the target whose forms are compared with plain ones")
    parser.add_argument("--layers", type=int)
    figures = run(**vars(parser.parse_args()))
    for figure in figures:
        print(f"{figure.what:<48}{figure.value:>10.4g} {figure.unit}")
    return 0 if all(figure.met for figure in figures) else 1


if __name__ == "__main__":
    raise SystemExit(main())
