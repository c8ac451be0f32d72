"""Names each value after the module and op that make it, so that names survive a change."""

from collections import Counter

from workbench.compiler.graph import Trace


def short_op(op: str) -> str:
    """`aten.add.Tensor` is `add`."""
    return op.split(".")[1].strip("_") if "." in op else op


class UniqueNames:
    """Hands out a name as it is the first time, and then with `#2`, `#3` and so on."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def __call__(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"


def name_values(trace: Trace) -> Trace:
    unique, names = UniqueNames(), {}
    for step in trace.steps:
        for output in step.outputs:
            if output.tensor.startswith("%"):
                names[output.tensor] = unique(f"{step.module}:{short_op(step.op)}")

    return trace.renamed(names)
