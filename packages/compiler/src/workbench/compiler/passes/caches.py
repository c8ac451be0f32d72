"""Sizes the KV stores as the model needs them: windows hold only their window, in whole pages."""

from msgspec.structs import replace

from workbench.compiler.graph import Sizes, Tensor, Trace
from workbench.core.program import Operand, Step
from workbench.core.units import round_up

_STORE_ARGUMENTS = {
    "kv_write": ("k_cache", "v_cache"),
    "attention": ("k", "v"),
    "latent_attention": ("latent_cache", "rope_cache"),
}


def size_caches(trace: Trace, sizes: Sizes, page_size: int | None) -> Trace:
    """A store that plain ops read keeps the whole context, unpaged: they see all of its rows."""
    if not page_size and all(_reach(step, sizes.context) == sizes.context for step in trace.steps):
        return trace
    steps, tensors, readers = list(trace.steps), dict(trace.tensors), trace.readers()
    postponed: dict[int, list[int]] = {}
    for index, write in enumerate(trace.steps):
        if write.op != "kv_write":
            continue
        stores = _stores(write)
        users = sorted({user for store in stores for user in readers[store.tensor]} - {index})
        if not users or any(not _reads_whole(steps[user], stores) for user in users):
            continue
        reach = max(_reach(steps[user], sizes.context) for user in users)
        rows = round_up(reach, page_size or 1)
        if rows == sizes.context and not page_size:
            continue
        pages, extra = rows // (page_size or rows), {}
        if page_size:
            table = Tensor((sizes.batch, pages), "int32", "input")
            tensors[f"block_table.{pages}"] = table
            extra = {"block_table": table.whole(f"block_table.{pages}")}
        for store in stores:
            old = tensors[store.tensor]
            shape = (sizes.batch * pages, rows // pages, *old.shape[2:])
            tensors[store.tensor] = replace(old, shape=shape)
        resized = [tensors[store.tensor].whole(store.tensor) for store in stores]
        steps[index] = _with_stores(write, resized, extra)
        if rows < sizes.context and sizes.tokens > 1:
            # Writing a chunk into a ring would bury keys that its first queries still see.
            extra = extra | {"k_new": write.inputs["k"], "v_new": write.inputs["v"]}
            postponed.setdefault(users[-1], []).append(index)
        for user in users:
            steps[user] = _with_stores(steps[user], resized, extra)
    moved = {index for indices in postponed.values() for index in indices}
    order = (i for at in range(len(steps)) if at not in moved for i in (at, *postponed.get(at, ())))
    return trace.with_steps((steps[index] for index in order), tensors)


def _stores(step: Step) -> list[Operand]:
    return [step.inputs[key] for key in _STORE_ARGUMENTS.get(step.op, ()) if key in step.inputs]


def _reads_whole(step: Step, stores: list[Operand]) -> bool:
    def plain(operands: list[Operand]) -> list[object]:
        return [(o.tensor, o.view.shape, o.view.offset, o.view.runs()) for o in operands]

    return plain(_stores(step)) == plain(stores)


def _reach(step: Step, context: int) -> int:
    return min(step.attrs.get("window") or step.attrs.get("chunk") or context, context)


def _with_stores(step: Step, stores: list[Operand], extra: dict[str, Operand]) -> Step:
    named = dict(zip(_STORE_ARGUMENTS[step.op], stores, strict=False))
    return replace(step, inputs=step.inputs | named | extra)
