"""Rotary position embedding, as the references share it."""

from __future__ import annotations

from workbench.manifest.lazy import torch
from workbench.manifest.signature import Option

ROPE_LAYOUT = Option("rope_layout", str, "neox", ("neox", "interleaved"))
ROTATION_FLOPS = 3
"""For each rotated element: two products and a sum."""


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, layout: str) -> torch.Tensor:
    """Turn one pair of `x`'s leading columns by each angle, in float32; later columns are kept."""
    half = cos.shape[-1]
    turned, kept = x[..., : 2 * half].float(), x[..., 2 * half :].float()
    pair_axis, pairs = (-2, (2, half)) if layout == "neox" else (-1, (half, 2))
    first, second = turned.unflatten(-1, pairs).unbind(pair_axis)
    rotated = torch.stack((first * cos - second * sin, second * cos + first * sin), pair_axis)
    return torch.cat((rotated.flatten(-2), kept), -1)


def table_rows(table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The cosines and sines that a `cos_sin_cache` holds for some positions."""
    rows, half = table[positions].float(), table.shape[-1] // 2
    return rows[..., :half], rows[..., half:]
