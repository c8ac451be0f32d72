"""Cycles of a matrix product on a systolic array, with no memory stalls."""

from operator import index

from workbench.core.errors import WorkbenchError, unknown


def gemm_cycles(
    m: int, n: int, k: int, rows: int = 32, cols: int = 32, dataflow: str = "ws"
) -> int:
    """Modelled cycles for an m × k input times a k × n weight on a rows × cols array.

    Two axes lie on the array, cut into folds, and the third streams through. Each fold fills and
    drains the whole array, and first loads its stationary operand unless that is the output.
    """
    for name, size, least in (
        ("m", m, 0),
        ("n", n, 0),
        ("k", k, 0),
        ("rows", rows, 1),
        ("cols", cols, 1),
    ):
        if not hasattr(size, "__index__") or size < least:
            raise WorkbenchError(f"{name} must be a whole number from {least} up, not {size!r}")
    m, n, k, rows, cols = map(index, (m, n, k, rows, cols))
    mappings = {"ws": (k, n, m, rows), "os": (m, n, k, 0), "is": (k, m, n, rows)}
    if dataflow.lower() not in mappings:
        raise unknown("dataflow", dataflow, mappings)
    on_rows, on_columns, streamed, loading = mappings[dataflow.lower()]
    folds = -(-on_rows // rows) * -(-on_columns // cols)
    return folds * (loading + streamed + rows + cols - 2) if streamed else 0
