"""run and verify, through the command line."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from support.models import FP32, tiny_checkpoint
from workbench.app.main import main
from workbench.compiler import compile_model


@pytest.fixture
def workbench(capsys):
    def workbench(*arguments, code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == code
        return capsys.readouterr()[code == 2]

    return workbench


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A build whose words are w0 to w95, and what transformers makes of "w1 w2 w3"."""
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_checkpoint("llama", folder / "model")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(96)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "model" / "tokenizer.json"))
    build = compile_model(folder / "model", context=16, with_weights=True, **FP32).save(
        folder / "build"
    )
    return build, model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4)[0, 3:].tolist()


def test_run_prints_the_new_tokens_as_text_and_as_json(workbench, llama):
    build, tokens = llama
    run, text = (
        ("run", build, "--prompt", "w1 w2 w3", "--new-tokens", 4),
        " ".join(f"w{n}" for n in tokens),
    )
    assert workbench(*run) == f"{text}\n"
    answer = json.loads(workbench(*run, "--format", "json"))
    assert (answer["tokens"], answer["text"]) == (tokens, text)


def test_verify_exits_by_its_thresholds(workbench, llama, tmp_path):
    model, text = llama[0].with_name("model"), tmp_path / "text.txt"
    text.write_text("w5 w9 w2 w70 w8")
    exact = json.loads(
        workbench("verify", llama[0], "--model", model, "--text", text, "--format", "json")
    )
    assert (exact["positions"], exact["top1"], len(exact["layers"])) == (5, 1, 2)
    rough = compile_model(model, context=16, weight_format="mxfp4", with_weights=True).save(
        tmp_path / "b"
    )
    assert "FAILED: KL" in workbench("verify", rough, "--model", model, "--max-kl", 1e-9, code=1)
    assert "--model" in workbench("verify", rough, code=2)


def test_a_dump_of_a_generation_is_checked_against_the_build(workbench, llama, tmp_path):
    np.save(tmp_path / "ids.npy", [1, 2, 3])
    dump, chosen = tmp_path / "dump", "model.layers.1.mlp.up_proj"
    workbench(
        "run",
        llama[0],
        "--input",
        f"input_ids={tmp_path / 'ids.npy'}",
        "--new-tokens",
        3,
        "--dump",
        chosen,
        "-o",
        dump,
    )
    assert "agree" in workbench("verify", llama[0], "--against", dump)
    vector = json.loads((dump / "dump.json").read_text())["passes"][2]["vectors"][-1]
    data = (dump / vector["file"]).read_bytes()
    (dump / vector["file"]).write_bytes(data[:8] + bytes([data[8] ^ 1]) + data[9:])
    report = workbench("verify", llama[0], "--against", dump, code=1)
    assert f"{chosen} (pass 2, decode)" in report
    assert f"({vector['address'] + 8})" in report


def test_a_classifier_names_its_classes(workbench, tmp_path):
    model = tiny_checkpoint("vit", tmp_path / "model")
    build = compile_model(tmp_path / "model", with_weights=True, **FP32).save(tmp_path / "build")
    Image.new("RGB", (40, 30), "white").save(tmp_path / "white.png")
    best = model(torch.ones(1, 3, 16, 16)).logits.argmax()
    assert (
        workbench("run", build, "--image", tmp_path / "white.png")
        .splitlines()[1]
        .endswith(f"LABEL_{best}")
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "give --prompt"),
        (("--prompt", ""), "no tokens"),
        (("--prompt", "w1 " * 17), "17 tokens"),
        (("--prompt", "w1", "--dump", "nothing*"), "matches no kernel"),
        (("--input", "input_ids"), "NAME=FILE"),
        (("--input", f"input_ids={__file__}"), "not a .npy file"),
        (("--image", __file__), "unknown phase 'vision'"),
    ],
)
def test_bad_input_to_run_is_named(flags, message, workbench, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in workbench("run", llama[0], *flags, code=2)
    assert not list(tmp_path.iterdir())
