"""Every implemented op of the manifest as a function: `ops.rms_norm(x, weight, eps=1e-5)`.

A function takes torch tensors, by position or by name, and checks them against the op's signature.
It returns the op's one output, a tuple of several, or None where the op only writes to its inputs.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.manifest import Entry, entries, find_entry


def __dir__() -> list[str]:
    return [each.name for each in entries() if each.status == "implemented"]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    found = find_entry(name)
    if found is None or found.status != "implemented":
        raise AttributeError(f"no implemented op is called {name!r}; see 'workbench manifest list'")
    return _function(found)


def _function(op: Entry) -> Callable[..., Any]:
    def function(*positional: Any, **named: Any) -> Any:
        args = dict(zip(op.defaults, positional, strict=False))
        if len(positional) > len(args):
            raise WorkbenchError(f"{op.name} takes at most these: {', '.join(op.defaults)}")
        if twice := args.keys() & named.keys():
            raise WorkbenchError(f"{op.name}: {min(twice)} is given both by position and by name")
        outputs = op.reference(**args, **named)
        return outputs[0] if len(outputs) == 1 else outputs or None

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.summary
    vars(function)["__signature__"] = Signature(
        [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in op.defaults.items()
        ]
    )
    return function
