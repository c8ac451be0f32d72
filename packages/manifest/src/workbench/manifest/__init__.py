"""What each accelerator op means and the least it can cost."""

from workbench.manifest.call import Call
from workbench.manifest.registry import entries, entry, family, find_entry, register, unregister
from workbench.manifest.signature import Constraint, Option, Tensor
from workbench.manifest.spec import Entry, Roofline
from workbench.manifest.work import TensorArg, Work
from workbench.manifest.workload import Workload

__all__ = [
    "Call",
    "Constraint",
    "Entry",
    "Option",
    "Roofline",
    "Tensor",
    "TensorArg",
    "Work",
    "Workload",
    "entries",
    "entry",
    "family",
    "find_entry",
    "register",
    "unregister",
]
