"""Imported timings and timed counts."""

import pytest
import torch

from support.reference import ROOT
from workbench.compiler import compile_model
from workbench.core import WorkbenchError
from workbench.perf_counter import count
from workbench.perf_counter.timings import Timing, match_timings, read_timings


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "times.csv").write_bytes(text.encode(encoding))
    return [
        (each.name, pytest.approx(each.seconds)) for each in read_timings(tmp_path / "times.csv")
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,seconds\na,0.0000125\nb,1.2345e-3\n", "utf-8"),
        ("Name,Time (us)\r\na,12.5\r\n\r\nb,1234.5\r\n", "utf-8-sig"),
        ("Run 4, board B\n\nkernel;duration [µs]\na;12,5\n;\nb;1.234,5\n", "cp1252"),
        ("time_ms\tKernel Name\n0.0125\ta\n1.2345\tb", "utf-16"),
        ('sep=,\nname,time (us),calls\na,12.5,3\nb,"1,234.5",3\n', "utf-8"),
        ("name, latency\na, 12.5 us\nb, 1.2345ms\n", "utf-8"),
        ("name,seconds,measured_seconds\na,1,1.25e-05\nskipped,1,\nb,1,0.0012345\n", "utf-8"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(text, encoding, tmp_path):
    assert read(tmp_path, text, encoding) == [("a", 12.5e-6), ("b", 1234.5e-6)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name;us\na;1,234\n",
            "line 2: '1,234' could hold a decimal mark or a thousands separator",
        ),
        ("name;us\na;1,5\nb;2.5\n", "mix decimal points and decimal commas"),
        ("name,us\na,1,5\n", "line 2 has more cells"),
        ("name,time\na,1.5\n", "has no unit"),
        ("name,cpu us,gpu us\na,1,2\n", "more than one column"),
        ("name,us\na,-1\n", "line 2: '-1' is not a time"),
        ("name,us\na,0\n", "above zero"),
        ("a,1\n", "no header row"),
        ("name,us\n", "no timings"),
        ('{"traceEvents": [', "not a whole profiler trace"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, message, tmp_path):
    with pytest.raises(WorkbenchError, match=message):
        read(tmp_path, text)


def test_a_torch_profiler_trace_gives_its_marked_ranges(tmp_path):
    with torch.profiler.profile() as profile, torch.profiler.record_function("project"):
        torch.ones(8, 8) @ torch.ones(8, 8)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    (marked,) = (event for event in profile.events() if event.name == "project")
    expected = Timing("project", "", pytest.approx(marked.cpu_time_total * 1e-6, rel=0.01))
    assert read_timings(tmp_path / "trace.json") == [expected]


def test_repeats_give_their_median_and_strangers_are_listed():
    kernels = compile_model(ROOT / "docs/examples/dequant-gemm-softmax.toml").kernels
    timings = [
        Timing(name, "", s)
        for name, s in [("project", 1), ("Project", 9), ("project", 2), ("x", 1)]
    ]
    assert match_timings(timings, kernels) == ({("sequence", "project"): 2}, ["x"])


def test_a_timed_count_has_each_ops_seconds(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr("workbench.perf_counter.recorder.perf_counter", lambda: next(ticks) ** 2)
    x = torch.ones(4, 4)
    assert [op.seconds for op in count(lambda: (x @ x).relu(), timed=True).ops] == [1, 5]
    assert count(torch.relu, x).ops[0].seconds is None
