"""StableHLO exports of real models through IREE, against transformers and `workbench run`."""

import tracemalloc
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from tools.benchmarks.figures import Figure, timed
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

from workbench.compiler import compile_model
from workbench.compiler.export import export
from workbench.compiler.export.stablehlo.driver import Driver
from workbench.core import CompileResult
from workbench.simulator.run import Machine
from workbench.simulator.run.text import feed, load_tokenizer, prefill

PROMPT, NEW_TOKENS = "The three largest rivers of Europe, in order of their length, are", 24
FP32 = {"weight_format": "fp32", "kv_format": "fp32", "activation_format": "fp32"}


def exported(model: str, folder: Path, **options: Any) -> tuple[CompileResult, Driver]:
    result = compile_model(model, with_weights=True, **FP32 | options)
    export(result.save(folder / "build"), "stablehlo", folder / "export")
    return result, Driver(folder / "export")


def gap(ours: Any, theirs: Any) -> float:
    """The largest difference, as a share of the largest logit."""
    return float(np.abs(ours - theirs.numpy()).max() / theirs.abs().max())


def greedy_tokens(folder: Path) -> list[Figure]:
    result, driver = exported("smollm2-135m", folder, context=64, prefill=8)
    prompt = load_tokenizer(folder / "build").encode(PROMPT).ids
    model = AutoModelForCausalLM.from_pretrained(result.source.hub_id, dtype=torch.float32)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
    expected = theirs[0, len(prompt) :].tolist()
    equal = np.mean(np.equal(driver.generate(prompt, len(expected)), expected))

    def again() -> None:
        export(folder / "build", "stablehlo", folder / "again")

    _, seconds = timed(again)
    tracemalloc.start()
    again()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    largest = max(result.hbm_sizes.values())
    return [
        Figure(f"SmolLM2 fp32: of {len(expected)} greedy tokens, equal", equal, at_least=1),
        Figure("SmolLM2 fp32: time to export", seconds, "s"),
        Figure(
            "SmolLM2 fp32: export's heap over the largest tensor", peak / largest, "×", at_most=1
        ),
    ]


def quantised(folder: Path, weights: str, others: str, at_most: float) -> Figure:
    formats = {"weight_format": weights, "kv_format": others, "activation_format": others}
    _, driver = exported("smollm2-135m", folder, context=64, prefill=8, **formats)
    machine, prompt = Machine(folder / "build"), load_tokenizer(folder / "build").encode(PROMPT).ids
    theirs, gaps = prefill(machine, prompt), []
    for position, ours in enumerate(islice(driver.logits(prompt), 8), len(prompt)):
        gaps.append(gap(ours, theirs))
        theirs = feed(machine, "decode", [int(ours.argmax())], position)
    return Figure(
        f"SmolLM2 {weights}, {others} activations: gap to run", max(gaps), at_most=at_most
    )


def vision(folder: Path, target: str) -> Figure:
    result, driver = exported("vit-base", folder, target=target)
    model = AutoModelForImageClassification.from_pretrained(result.source.hub_id)
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        theirs = model(pixels).logits
    ours = driver.call("vision", {"pixel_values": pixels.numpy()})["logits"]
    return Figure(f"ViT-B/16 on {target}: gap to transformers", gap(ours, theirs), at_most=1e-4)


def run() -> list[Figure]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        return [
            *greedy_tokens(folder),
            *(quantised(folder, weights, "fp32", 1e-4) for weights in ("int8", "mxfp8")),
            # A sum's order can tip a bfloat16 rounding either way, in each of 30 layers.
            quantised(folder, "int8", "bf16", 2**-5),
            *(vision(folder, target) for target in ("h200", "plena")),
        ]
