"""Planning problems, for the planner's tests and its benchmark."""

import csv
import random


def read_packing(path):
    with path.open(newline="") as file:
        rows = csv.DictReader(file)
        return [(int(row["lower"]), int(row["upper"]) - 1, int(row["size"])) for row in rows]


def transformer(layers, hidden=4096, kv=1024, inner=14336, tokens=512):
    """A decoder's activations: eleven to a layer, beside two long-lived rope tables."""
    layer = [
        (0, 3, hidden),  # norm
        (1, 4, hidden),  # q
        (2, 4, kv),
        (3, 4, kv),
        (4, 5, hidden),  # attention
        (5, 10, hidden),  # residual
        (6, 8, hidden),  # norm
        (7, 9, inner),
        (8, 9, inner),
        (9, 10, inner),
        (10, 16, hidden),  # residual
    ]
    buffers = [(0, 11 * layers - 6, 128 * tokens * 4)] * 2
    for start in range(1, 11 * layers, 11):
        buffers += [(start + a, start + b, 2 * tokens * width) for a, b, width in layer]
    return buffers


def irregular(count, long_share=0.02, long_life=300, seed=0):
    """One buffer a step, of mixed sizes. Most die within a few steps, and a few last long."""
    chance = random.Random(seed)
    return [
        (
            step,
            step + chance.randint(1, long_life if chance.random() < long_share else 6),
            1024 * chance.choice([1, 4, 16, 64, 224, 256]),
        )
        for step in range(count)
    ]


def plan_height(buffers, offsets):
    return max((at + size for at, (_, _, size) in zip(offsets, buffers, strict=True)), default=0)
