"""Builds and IREE modules for the tests of the exports and the simulator."""

import numpy as np

from workbench.compiler.export.stablehlo.value import BOOL, FLOAT, LONG, Value, new_block

QUICK = ("--iree-opt-const-eval=false",)
_ELEMENTS = {"bool": BOOL, "int64": LONG, "float32": FLOAT, "int8": "i8", "float16": "f16"}

MIXED_SEQUENCE = {
    "name": 'a "quoted" \\ näme',
    "buffers": {
        'x "in"': {"shape": [4, 32], "dtype": "bf16", "role": "input"},
        "w\\é": {"shape": [32, 6], "dtype": "bf16", "role": "input"},
        "scores": {"shape": [2, 8], "dtype": "fp32", "role": "input"},
        "rows": {"shape": [1, 3, 1, 2], "dtype": "fp32", "role": "input"},
        "store": {"shape": [1, 5, 1, 2], "dtype": "fp32", "role": "input"},
        "position": {"shape": [], "dtype": "int32", "values": 1},
        "length": {"shape": [], "dtype": "int32", "values": 2},
        "both": {"shape": [4, 8], "dtype": "fp32", "role": "output"},
        "y": {"shape": [4, 6], "dtype": "bf16", "role": "output"},
    },
    "steps": [
        {"op": "gemm", "args": {"a": 'x "in"', "b": "w\\é"}, "outputs": ["y"], "name": "\n}"},
        *(
            {
                "op": op,
                "args": {"x": "scores"},
                "outputs": [{"buffer": "both", "offset": offset, "size": 64}],
            }
            for op, offset in (("softmax", 64), ("rms_norm", 0))
        ),
        {
            "op": "kv_write",
            "args": {"k": "rows", "k_cache": "store", "position": "position", "length": "length"},
        },
    ],
}


def evaluate(cases, folder):
    """Run (function of values, arrays) pairs as one IREE module. Gives each one's results."""
    from iree import runtime

    from workbench.compiler.export.stablehlo.driver import CPU, compile_export

    taken, arrays, given, counts = [], [], [], []
    with new_block() as body:
        for function, inputs in cases:
            values = [
                Value(f"%arg{len(taken) + n}", x.shape, _ELEMENTS[x.dtype.name])
                for n, x in enumerate(inputs)
            ]
            results = [x.to(FLOAT) for x in function(*values)]
            taken, arrays, given = taken + values, arrays + list(inputs), given + results
            counts.append(len(results))
    types = ", ".join(x.type for x in given)
    lines = [
        f"func.func @main({', '.join(f'{x.name}: {x.type}' for x in taken)}) -> ({types}) {{",
        *body.lines,
        f"return {', '.join(x.name for x in given)} : {types}\n}}",
    ]
    (folder / "model.mlir").write_text("\n".join(lines))
    module = runtime.load_vm_flatbuffer(compile_export(folder, flags=QUICK), driver=CPU)
    results = iter(module.main(*arrays))
    return [[np.array(next(results).to_host()) for _ in range(count)] for count in counts]
