"""What the tables of ATen costs are written in."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from workbench.manifest.call import Args
from workbench.manifest.work import TensorArg, Work


class Operands(Struct, frozen=True):
    """One call of an ATen op. `op["self"]` is an argument, or None if it is not given."""

    args: Args
    outputs: Sequence[TensorArg]
    in_place: bool

    def __getitem__(self, name: str) -> Any:
        return self.args.get(name)

    @property
    def source(self) -> TensorArg:
        """The main input, which schemas call `self` or `input`."""
        tensor: TensorArg = self["self"] or self["input"]
        return tensor

    @property
    def result(self) -> TensorArg:
        return self.outputs[0]

    def scales(self, name: str) -> bool:
        """Whether a scalar factor such as `alpha` costs a multiplication."""
        return self[name] not in (None, 1)

    def listed(self, name: str) -> dict[int, TensorArg]:
        """The tensors of a list argument, by their place in it."""
        prefix = f"{name}."
        items = ((key, value) for key, value in self.args.items() if key.startswith(prefix))
        return {int(key.removeprefix(prefix)): value for key, value in items if value}


Cost = Callable[[Operands], Work]


def each(names: str, cost: Cost) -> dict[str, Cost]:
    """Rows for the ops that `names` lists, with spaces between."""
    return dict.fromkeys(names.split(), cost)
