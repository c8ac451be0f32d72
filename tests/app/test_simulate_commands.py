import csv
import json

import pytest

from support.models import tiny_fields, write_config
from support.reference import reference
from workbench.app.main import main
from workbench.compiler import compile_model


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    root = tmp_path_factory.mktemp("simulate")
    config = write_config(root / "model", tiny_fields("llama"))
    return str(compile_model(config, context=64, prefill=8).save(root / "build"))


def test_simulate_prints_the_same_figures_in_each_format(build, tmp_path, capsys):
    printed = {}
    for kind in ("json", "csv", "text"):
        options = ["--capacity", "16K", "--policy", "LRU", "--trace", str(tmp_path / "trace.json")]
        assert main(["simulate", build, "--new-tokens", "9", *options, "--format", kind]) == 0
        printed[kind] = capsys.readouterr().out
    data, (row,) = json.loads(printed["json"]), csv.DictReader(printed["csv"].splitlines())
    assert (data["regime"], data["policy"], data["new_tokens"]) == ("weight-stream", "lru", 9)
    assert data["tokens_per_second"] == 1 / data["tpot_seconds"] == 1 / float(row["tpot_seconds"])
    assert "weight-stream, lru" in printed["text"]
    assert "modelled" in printed["text"]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_weight_manifest_of_a_plena_folder(tmp_path, capsys):
    folder, file = reference("plena/damaged"), tmp_path / "manifest.json"
    expected = json.loads((folder / "expected_manifest.json").read_text())
    assert main(["weight-manifest", str(folder), "--target", "custom-a7", "-o", str(file)]) == 0
    assert "W_o_0: overlaps W_up_0" in capsys.readouterr().err
    assert main(["weight-manifest", str(folder), "--capacity", "512M"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(file.read_text()) == expected


def test_an_export_opens_again_and_a_wrong_kind_is_named(build, tmp_path, capsys):
    assert main(["export", build, "--to", "plena", "-o", str(tmp_path)]) == 0
    assert main(["simulate", str(tmp_path), "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["regime"] == "resident"
    assert main(["export", build, "--to", "stable-hlo", "-o", str(tmp_path)]) == 2
    assert "did you mean 'stablehlo'" in capsys.readouterr().err
