"""A checkpoint's safetensors files, single or sharded, in a folder or on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from workbench.compiler.progress import Progress
from workbench.compiler.source import Model
from workbench.compiler.source.config import read_fields
from workbench.compiler.source.hub import download, download_if_there
from workbench.core.errors import WorkbenchError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_READABLE = {"F64", "F32", "F16", "BF16", "I64", "I32", "BOOL"}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise WorkbenchError(
            f"cannot read {path}: it is missing, cut off or damaged ({error}); fetch it again"
        ) from None


class Checkpoint:
    """`shapes` has every tensor's name. Files are opened for one tensor at a time."""

    def __init__(self, model: Model, progress: Progress) -> None:
        self.name, self._folder, self._hub_id = model.name, model.folder, model.source.hub_id
        if not (self._folder or self._hub_id):
            raise WorkbenchError(f"the weights of {model.name} are not known; give its folder")
        progress(f"Finding the weights of {model.name}", None)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in self._shards(progress):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    self.shapes[key] = tuple(header.get_shape())
                    self._places[key] = (path, header.get_dtype())

    def file_if_there(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        return download_if_there(str(self._hub_id), name)

    def _shards(self, progress: Progress) -> Iterator[Path]:
        if single := self.file_if_there(_SINGLE):
            yield single
            return
        index = self.file_if_there(_INDEX)
        if index is None:
            raise self._no_safetensors()
        fields = read_fields(index)
        listed = fields.get("weight_map") if isinstance(fields, dict) else None
        names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise WorkbenchError(f"{index} must list files beside it under 'weight_map'")
        for done, name in enumerate(names):
            progress(f"Fetching {name}", done / len(names))
            yield self._folder / name if self._folder else download(str(self._hub_id), name)

    def _no_safetensors(self) -> WorkbenchError:
        pickles = [p.name for g in _PICKLES for p in self._folder.glob(g)] if self._folder else []
        if pickles:
            return WorkbenchError(
                f"{self.name} has only a pickle checkpoint ({min(pickles)}), which could run code "
                "when loaded; convert it to safetensors"
            )
        return WorkbenchError(
            f"cannot find {_SINGLE} or {_INDEX} for {self.name}; give a folder or a reachable hub "
            "model with safetensors weights (pickle checkpoints are never loaded)"
        )

    def placeholder(self, key: str) -> torch.Tensor:
        """A meta tensor of the right shape, once the stored type is known to be plain."""
        if (stored := self._places[key][1]) not in _READABLE:
            raise WorkbenchError(
                f"the checkpoint's {key} is quantised ({stored}); use the unquantised checkpoint"
            )
        return torch.empty(self.shapes[key], device="meta")

    def tensor(self, key: str) -> torch.Tensor:
        with _opened(self._places[key][0]) as file:
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor
