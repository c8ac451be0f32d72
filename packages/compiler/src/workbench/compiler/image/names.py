"""Maps a checkpoint's tensors to a model's weights, by transformers' own renames and merges."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from workbench.compiler.capture.session import using_transformers
from workbench.compiler.image.checkpoint import Checkpoint
from workbench.core.errors import WorkbenchError
from workbench.core.result import CompileResult

Loader = Callable[[], dict[str, torch.Tensor]]
"""Reads the few checkpoint tensors that go together, and gives the weights that they make."""


class _Matching:
    def __init__(self, result: CompileResult) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        from workbench.compiler.capture.model import build_config, build_model

        self._model = build_model(build_config(result.source.config, result.requested.layers))
        self._transforms = get_model_conversion_mapping(self._model)
        self._state = self._model.state_dict(keep_vars=True)
        regions = {region.name for region in result.regions}
        by_identity = {id(tensor): name for name, tensor in self._state.items() if name in regions}
        self._region_of = {
            name: by_identity.get(id(tensor)) for name, tensor in self._state.items()
        }

    def groups(self, keys: list[str]) -> dict[str, list[tuple[str, str | None]]]:
        """By the first weight that they make: checkpoint keys, with their merges' patterns."""
        from transformers import core_model_loading as loading

        renames = [t for t in self._transforms if isinstance(t, loading.WeightRenaming)]
        merges = [t for t in self._transforms if isinstance(t, loading.WeightConverter)]
        prefix, groups = self._model.base_model_prefix, {}  # type: ignore[var-annotated]
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renames, merges, prefix, self._state)
            if name not in self._state:
                name, pattern = loading.rename_source_key(key, [], [], prefix, self._state)
            if name in self._state:
                groups.setdefault(name, []).append((key, pattern))
        return groups

    def convert(
        self, name: str, members: list[tuple[str, str | None]], read: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The regions that a group fills."""
        key, pattern = members[0]
        if pattern is None:
            made: dict[str, Any] = {name: read(key)} if self._region_of[name] else {}
        else:
            with using_transformers(f"cannot make {name} from the checkpoint's {key}"):
                merge = deepcopy(next(t for t in self._transforms if pattern in t.source_patterns))
                for key, pattern in members:
                    merge.add_tensor(name, key, pattern, partial(read, key))
                made = merge.convert(name, model=self._model, config=self._model.config)
        return {
            region: tensor[0] if isinstance(tensor, list) else tensor
            for target, tensor in made.items()
            if (region := self._region_of.get(target))
        }


def match_weights(result: CompileResult, checkpoint: Checkpoint) -> list[Loader]:
    """A loader for every weight, after a dry run on meta tensors. Tied ones are loaded once."""
    with using_transformers(f"cannot match the weights of {result.model}"):
        matching = _Matching(result)
        groups = matching.groups(list(checkpoint.shapes))
    missing = {
        region.name: region.shape
        for region in result.regions
        if region.kind == "weight" and region.name not in result.constants
    }
    loaders: list[Loader] = []
    for name, members in groups.items():
        made = matching.convert(name, members, checkpoint.placeholder)
        if not made.keys() & missing.keys():
            continue
        for region, tensor in made.items():
            if (shape := missing.pop(region, tensor.shape)) != tensor.shape:
                raise WorkbenchError(
                    f"the checkpoint's {members[0][0]} gives {region} the shape "
                    f"{list(tensor.shape)}, where the config has {list(shape)}; use the config "
                    "that the checkpoint was saved with"
                )
        loaders.append(partial(matching.convert, name, members, checkpoint.tensor))
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise WorkbenchError(
            f"the checkpoint of {result.model} lacks {next(iter(missing))}{others}; use the config "
            "that it was saved with, or fetch it again"
        )
    return loaders
