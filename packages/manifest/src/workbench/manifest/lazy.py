"""`torch`, imported at its first use, so that reading and pricing the manifest never loads it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.core.errors import WorkbenchError

__all__ = ["torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            module = import_module("torch")
        except ModuleNotFoundError:
            raise WorkbenchError(
                "running an op needs torch; install 'hbm-workbench-manifest[reference]'"
            ) from None
        value = vars(self)[name] = getattr(module, name)
        return value


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()
