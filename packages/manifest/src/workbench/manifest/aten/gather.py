"""Ops that reach into a tensor by index. Only the elements that they touch count.

Where the indices' values are not known, they are taken to be distinct.
"""

from collections.abc import Callable
from itertools import product
from math import prod

from workbench.core.dtypes import DTYPES
from workbench.manifest.aten.terms import Cost, Operands, each
from workbench.manifest.expression import broadcast
from workbench.manifest.work import TensorArg, Work

_Reach = Callable[[Operands], tuple[int, int]]
"""How many elements of `self` an op visits: with repeats, then without."""


def _rows(table: TensorArg, axis: int, index: TensorArg) -> tuple[int, int]:
    """Whole slices of `table`, picked along one axis."""
    count = (table.shape or (1,))[axis] or 1
    if index.values is None:
        distinct = min(index.elements, count)
    else:
        distinct = len({value % count for value in index.flat_values()})
    return index.elements * (table.elements // count), distinct * (table.elements // count)


def _slices(op: Operands) -> tuple[int, int]:
    return _rows(op.source, op["dim"], op["index"])


def _elements(op: Operands) -> tuple[int, int]:
    """One element for each index, which replaces one of its own coordinates."""
    index, table = op["index"], op.source
    if not index.shape or not table.shape:
        return index.elements, min(index.elements, 1)
    axis = op["dim"] % len(index.shape)
    length, inner = index.shape[axis], prod(index.shape[axis + 1 :])
    if index.values is None:
        return index.elements, index.elements // (length or 1) * min(length, table.shape[axis])
    values = enumerate(index.flat_values())
    return index.elements, len(
        {(at // (length * inner), value, at % inner) for at, value in values}
    )


def _is_mask(index: TensorArg) -> bool:
    return DTYPES[index.dtype].category in ("bool", "uint")


def _coordinates(index: TensorArg, sizes: tuple[int, ...]) -> TensorArg:
    """An index as the places that it picks among the axes that it covers."""
    if not _is_mask(index):
        known = index.values is not None
        places = [value % sizes[0] for value in index.flat_values()] if known else None
        return TensorArg(index.shape, index.dtype, places)
    if index.values is None:
        return TensorArg((index.elements,), index.dtype)
    places = [at for at, chosen in enumerate(index.flat_values()) if chosen]
    return TensorArg((len(places),), index.dtype, places)


def _broadcast_places(index: TensorArg, shape: tuple[int, ...]) -> list[int]:
    own = (1,) * (len(shape) - len(index.shape)) + index.shape
    steps = [
        [at * prod(own[axis + 1 :]) * (own[axis] > 1) for at in range(size)]
        for axis, size in enumerate(shape)
    ]
    return [index.values[sum(offsets)] for offsets in product(*steps)]


def _advanced(op: Operands) -> tuple[int, int]:
    """`self[indices]`: index tensors broadcast together, and a mask covers several axes."""
    indices, covered, extra_axes = [], 1, 0
    for place, index in sorted(op.listed("indices").items()):
        width = len(index.shape) if _is_mask(index) else 1
        sizes = op.source.shape[place + extra_axes :][:width]
        indices.append(_coordinates(index, sizes))
        covered, extra_axes = covered * prod(sizes), extra_axes + width - 1
    shape = broadcast(*(index.shape for index in indices)) or ()
    if any(index.values is None for index in indices):
        distinct = min(prod(shape), covered)
    else:
        columns = (_broadcast_places(index, shape) for index in indices)
        distinct = len(set(zip(*columns, strict=True)))
    rest = op.source.elements // (covered or 1)
    return prod(shape) * rest, distinct * rest


def _masked(op: Operands) -> int:
    mask = op["mask"]
    if mask.values is None:
        return op.source.elements
    return int(sum(mask.flat_values()) * op.source.elements // (mask.elements or 1))


def _reads(reach: _Reach) -> Cost:
    return lambda op: Work(0, {"self": reach(op)[1]})


def _updates(reach: _Reach, combines: bool = False) -> Cost:
    """In place, only what is reached is touched; otherwise the rest of `self` is copied too."""

    def cost(op: Operands) -> Work:
        visits, distinct = reach(op)
        combining = combines or bool(op["accumulate"] or op["reduce"])
        flops = visits * (combining + op.scales("alpha"))
        reads = {"src": visits} if op["src"] else {}
        if not op.in_place:
            return Work(flops, reads | {"self": op.source.elements - distinct * (not combining)})
        return Work(
            flops, reads | {"self": distinct * combining}, {"self": distinct, "0": distinct}
        )

    return cost


def _masked_scatter(op: Operands) -> Work:
    chosen = min(_masked(op), op["source"].elements)
    work = _updates(lambda _: (chosen, chosen))(op)
    return Work(0, {**work.reads, "source": chosen}, work.writes)


def _embedding(op: Operands) -> Work:
    return Work(0, {"weight": _rows(op["weight"], 0, op["indices"])[1]})


def _embedding_bag(op: Operands) -> Work:
    visits, distinct = _rows(op["weight"], 0, op["indices"])
    return Work(visits * (1 + bool(op["per_sample_weights"])), {"weight": distinct})


def _take(op: Operands) -> tuple[int, int]:
    return _rows(TensorArg((op.source.elements,), op.source.dtype), 0, op["index"])


COSTS: dict[str, Cost] = {
    "embedding": _embedding,
    **each("_embedding_bag _embedding_bag_forward_only", _embedding_bag),
    "embedding_dense_backward": lambda op: Work(op["grad_output"].elements),
    "gather": _reads(_elements),
    **each("index _unsafe_index", _reads(_advanced)),
    "index_select": _reads(_slices),
    "take": _reads(_take),
    "masked_select": lambda op: Work(0, {"self": min(op.result.elements, op.source.elements)}),
    **each("index_put _index_put_impl _unsafe_index_put", _updates(_advanced)),
    **each("index_copy index_fill index_reduce", _updates(_slices)),
    "index_add": _updates(_slices, combines=True),
    **each("scatter scatter_reduce", _updates(_elements)),
    "scatter_add": _updates(_elements, combines=True),
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": lambda op: Work(0),
}
