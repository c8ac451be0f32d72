"""`torch`, imported at its first use, so that reading and pricing the manifest never loads it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.core.errors import require

__all__ = ["torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        require("running an op", "torch")
        value = vars(self)[name] = getattr(import_module("torch"), name)
        return value


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()
