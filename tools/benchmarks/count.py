"""`count` against torch's own FLOP counter, forward and backward on the meta device."""

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from workbench.perf_counter import count

from .figures import Figure, timed

REPEATS = 5


def _time_ratio(model: torch.nn.Module, inputs: torch.Tensor) -> float:
    def step() -> None:
        model.zero_grad()
        model(inputs).last_hidden_state.sum().backward()

    def with_torch() -> None:
        with FlopCounterMode(display=False):
            step()

    # The two take turns, so that other load falls on both alike.
    rounds = [(timed(lambda: count(step))[1], timed(with_torch)[1]) for _ in range(REPEATS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return float(ours / theirs)


def run() -> list[Figure]:
    with torch.device("meta"):
        image, text = torch.empty(2, 3, 224, 224), torch.zeros(2, 128, dtype=torch.long)
        cases = {
            "ResNet-50": (transformers.ResNetModel(transformers.ResNetConfig()), image),
            "ViT": (transformers.ViTModel(transformers.ViTConfig()), image),
            "BERT": (transformers.BertModel(transformers.BertConfig()), text),
        }
    return [
        Figure(
            f"count's time over torch's FLOP counter, {name}", _time_ratio(*case), "×", at_most=1.5
        )
        for name, case in cases.items()
    ]
