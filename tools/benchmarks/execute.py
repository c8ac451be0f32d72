"""SmolLM2 in float32 on this CPU: `run` beside transformers, and the roofline beside the clock."""

import tempfile
from pathlib import Path

import torch
import transformers
from tools.benchmarks.figures import Figure, best_seconds

from workbench.compiler import compile_model, presets
from workbench.perf_counter.calibration import calibrate
from workbench.simulator import simulate
from workbench.simulator.run import Machine, generate
from workbench.simulator.run.timing import time_kernels

MODEL, CONTEXT, NEW_TOKENS = "smollm2-135m", 256, 48
PROMPT = list(range(100, 116))


def run() -> list[Figure]:
    transformers.logging.disable_progress_bar()
    target, _ = calibrate("this-machine", "cpu")
    hub_id = presets()[MODEL].hub_id
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        result = compile_model(MODEL, target, context=CONTEXT, with_weights=True)
        build = result.save(Path(folder) / "whole")
        measured = time_kernels(build, ["prefill", "decode"], 7, lambda what, share: None)
        chunked = compile_model(
            MODEL, target, context=CONTEXT, prefill=len(PROMPT), with_weights=True
        )
        machine = Machine(chunked.save(Path(folder) / "chunked"))
        made = len(list(generate(machine, PROMPT, NEW_TOKENS)))
        ours = best_seconds(lambda: list(generate(machine, PROMPT, made)), 3)
    options = {"min_new_tokens": made, "max_new_tokens": made, "do_sample": False}
    theirs = best_seconds(lambda: model.generate(torch.tensor([PROMPT]), **options), 3)
    figures = [
        Figure("run, tokens a second", made / ours, "/s"),
        Figure("run over transformers, in tokens a second", theirs / ours, "×", at_least=0.5),
    ]
    simulated = simulate(result, new_tokens=1)
    for phase, predicted in (
        ("prefill", simulated.ttft_seconds),
        ("decode", simulated.tpot_seconds),
    ):
        clock = sum(seconds for (its, _), seconds in measured.items() if its == phase)
        floor = result.phase_totals(phase).seconds
        figures.append(Figure(f"{phase}: roofline over measured", floor / clock, "×"))
        figures.append(
            Figure(
                f"{phase}: simulated over measured",
                predicted / clock,
                "×",
                at_least=0.7,
                at_most=1.3,
            )
        )
    return figures
