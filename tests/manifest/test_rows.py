"""Rows files as users save them, and what is said of a bad line."""

import json

import pytest

from workbench.core import WorkbenchError
from workbench.manifest import Roofline, evaluate_rows


def tensor(*shape, dtype="bf16", **more):
    return {"shape": shape, "dtype": dtype, **more}


def line(op, **args):
    return json.dumps({"op": op, "args": args, "note": "ignored"})


GEMM = line("gemm", a=tensor(2, 3), b=tensor(3, 4))
LOGITS = tensor(2, 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_blank_lines_crlf_a_bom_and_letter_case_are_fine(tmp_path, encoding):
    shouted = (
        GEMM.replace('"op": "gemm"', '"Op": " GEMM"').replace("bf16", "BF16").replace("3", "3.0")
    )
    (tmp_path / "rows").write_bytes(f"{GEMM}\r\n\r\n  \r\n{shouted}".encode(encoding))
    least = Roofline(48, 24, 12, 16, "bfloat16")
    rows = [(row.line, row.op, row.roofline) for row in evaluate_rows(tmp_path / "rows")]
    assert rows == [(1, "gemm", least), (4, "gemm", least)]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{", "not JSON"),
        ("[" * 100_000, "too deep"),
        ("[]", "must look like"),
        ('{"op": "gemm", "op": "rope"}', "'op' is given twice"),
        (line("gem"), "unknown op 'gem'; did you mean 'gemm'"),
        (line("gemm", a=tensor(2, 3)), "gemm: the argument b is missing"),
        (line("softmax", x=LOGITS, dims=1), "softmax: unknown argument 'dims'; did you mean 'dim'"),
        (line("softmax", x=LOGITS, dim=True), "dim must be a whole number"),
        (line("softmax", x=LOGITS, dim=2), "softmax: it needs that dim is an axis of x"),
        (line("softmax", x=3), "x must be a tensor"),
        (line("softmax", x={"shape": [2]}), "needs a shape and a dtype"),
        (line("softmax", x=tensor(-1)), "sizes of 0 or more"),
        (line("softmax", x=tensor(10**30)), "over the limit"),
        (line("softmax", x=tensor(2, dtype="bf17")), "softmax: unknown dtype 'bf17'"),
        (line("softmax", x=tensor(2, dtype="int8")), "x is int8, but must be bfloat16"),
        (line("gemm", a=tensor(2, 3), b=tensor(5, 4)), r"b has shape \[5, 4\].*make \[3, 4\]"),
        (line("gemm", a=tensor(2), b=tensor(2, 4)), r"a has shape \[2\]"),
        (line("top_k_mask", logits=LOGITS, top_k=tensor(2, dtype="int32")), "give its values"),
        *(
            (line("top_k_mask", logits=LOGITS, top_k=tensor(2, dtype="int32", values=values)), why)
            for values, why in (
                ([1], "do not have its shape"),
                ([1, 1.5], "must all be int32"),
                ([1, 2**31], "must all be int32"),
                ([1, 0], "each top_k is 1 or more"),
            )
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, bad, message):
    (tmp_path / "rows").write_text(f"{GEMM}\n\n{bad}\n")
    with pytest.raises(WorkbenchError, match=f"line 3: .*{message}"):
        evaluate_rows(tmp_path / "rows")


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "rows").write_text("\n")
    with pytest.raises(WorkbenchError, match="holds no calls"):
        evaluate_rows(tmp_path / "rows")
