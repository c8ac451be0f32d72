"""Each layer's output, from a run and from transformers, and how far apart they are."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from workbench.core.program import Step
from workbench.core.result import CompileResult
from workbench.simulator.accuracy import LayerError
from workbench.simulator.run.machine import Observer


class LayerOutputs(Observer):
    """Keeps what the layers hand on: each value that a step outside its layer takes."""

    def __init__(self, result: CompileResult, phase: str, layers: Sequence[str]) -> None:
        self.outputs: dict[str, dict[str, list[torch.Tensor]]] = defaultdict(dict)
        known = set(layers)

        def layer_of(step: Step) -> str | None:
            paths = accumulate(step.module.split("."), lambda path, part: f"{path}.{part}")
            return next((path for path in paths if path in known), None)

        steps = [step for kernel in result.phase_kernels(phase) for step in kernel.steps]
        made = {step.outputs[0].tensor: layer_of(step) for step in steps if step.outputs}
        taken = {(o.tensor, layer_of(step)) for step in steps for o in step.inputs.values()}
        taken |= {(name, None) for each in result.phases for name in each.outputs}
        self._handed_on = {n: home for n, to in taken if (home := made.get(n)) and home != to}

    def step(self, step: Step, results: tuple[torch.Tensor, ...]) -> None:
        name = step.outputs[0].tensor if step.outputs else ""
        if layer := self._handed_on.get(name):
            self.outputs[layer].setdefault(name, []).append(results[0].clone())


def watch_layers(reference: Any, outputs: dict[str, torch.Tensor]) -> list[str]:
    """Have each layer, a block in a list of them, leave its output in `outputs`."""

    def keep(name: str, module: object, inputs: object, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        if isinstance(first, torch.Tensor):
            outputs[name] = first.clone()

    layers = {
        f"{path}.{index}": layer
        for path, module in reference.named_modules()
        if isinstance(module, torch.nn.ModuleList)
        for index, layer in module.named_children()
        if any(True for _ in layer.children())
    }
    for name, layer in layers.items():
        layer.register_forward_hook(partial(keep, name))
    return list(layers)


def layer_error(
    name: str, ours: dict[str, list[torch.Tensor]], theirs: torch.Tensor, batch: int
) -> LayerError | None:
    """A layer may hand on keys or state too: its output is the value nearest the true one."""
    candidates = (torch.cat([each.reshape(batch, -1)[0] for each in v]) for v in ours.values())
    expected = theirs.reshape(-1)
    errors = [
        finite((found - expected).norm() / expected.norm().clamp_min(1e-30))
        for found in candidates
        if found.shape == expected.shape
    ]
    return LayerError(name, min(errors)) if errors else None


def finite(figure: torch.Tensor) -> float:
    """JSON has no NaN. A run that made one is as wrong as can be."""
    return float(figure.float().nan_to_num(nan=torch.finfo(torch.float32).max))
