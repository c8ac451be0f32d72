"""Seeded torch inputs that are valid for a workload."""

from __future__ import annotations

from typing import Any

from workbench.core.dtypes import DTYPES
from workbench.manifest.lazy import torch
from workbench.manifest.signature import Example, Tensor
from workbench.manifest.spec import Entry
from workbench.manifest.work import TensorArg
from workbench.manifest.workload import Workload


def uniform(low: float, high: float) -> Example:
    return lambda shape, generator: low + (high - low) * torch.rand(shape, generator=generator)


def example_inputs(
    entry: Entry, workload: Workload, seed: int = 0, meta: bool = False
) -> dict[str, Any]:
    """Arguments for `entry.reference`. With `meta`, only tensors with given values hold data."""
    generator = torch.Generator().manual_seed(seed)
    args = dict(workload.args)
    for spec, tensor in entry.bind(args).tensors():
        dtype = getattr(torch, tensor.dtype)
        if tensor.values is not None:
            args[spec.name] = torch.tensor(tensor.values, dtype=dtype).reshape(tensor.shape)
        elif meta:
            args[spec.name] = torch.empty(tensor.shape, dtype=dtype, device="meta")
        else:
            args[spec.name] = _draw(spec, tensor, generator).to(dtype)
    return args


def _draw(spec: Tensor, tensor: TensorArg, generator: torch.Generator) -> torch.Tensor:
    if spec.example:
        return spec.example(tensor.shape, generator)
    category = DTYPES[tensor.dtype].category
    if category in ("float", "complex"):
        return torch.randn(tensor.shape, generator=generator)
    low, high = {"int": (-127, 128), "uint": (0, 256), "bool": (0, 2)}[category]
    return torch.randint(low, high, tensor.shape, generator=generator)
