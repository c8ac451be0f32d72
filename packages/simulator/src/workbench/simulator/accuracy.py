"""How close a build's numbers are to its model's, and the file that keeps the answer."""

from pathlib import Path

from msgspec import Struct

from workbench.core.build import read_finding
from workbench.core.dtypes import DTYPES
from workbench.core.result import CompileResult

ACCURACY_FILE = "accuracy.json"


class LayerError(Struct, frozen=True):
    """The norm of the difference in a layer's output, over the norm of the true output."""

    name: str
    relative_error: float


class Accuracy(Struct, frozen=True):
    """Measured against transformers in float32, over `positions` rows of the output.

    `top1` is the share of rows with the same largest entry, `kl` the mean divergence in nats from
    the model's distribution, and `max_error` the largest difference in any logit.
    """

    positions: int
    top1: float
    kl: float
    max_error: float
    layers: tuple[LayerError, ...] = ()


class Thresholds(Struct, frozen=True):
    """What a build must reach. `max_layer_error` only names the first layer to go wrong."""

    max_kl: float
    max_layer_error: float
    min_top1: float = 0.0
    max_error: float | None = None

    def failures(self, accuracy: Accuracy) -> list[str]:
        checks = (
            (accuracy.kl <= self.max_kl, f"KL {accuracy.kl:.3g} is above {self.max_kl:g}"),
            (
                accuracy.top1 >= self.min_top1,
                f"top-1 {accuracy.top1:.3g} is below {self.min_top1:g}",
            ),
            (
                self.max_error is None or accuracy.max_error <= self.max_error,
                f"the largest error {accuracy.max_error:.3g} is above {self.max_error}",
            ),
        )
        return [message for holds, message in checks if not holds]

    def first_wrong_layer(self, accuracy: Accuracy) -> str | None:
        wrong = (e.name for e in accuracy.layers if not e.relative_error <= self.max_layer_error)
        return next(wrong, None)


def default_thresholds(result: CompileResult) -> Thresholds:
    """Loose enough for the rounding of the build's narrowest format, and no looser."""
    formats = {row.form.format for rows in (result.regions, result.buffers) for row in rows}
    lossy = (f for f in formats if not f.is_plain or DTYPES[f.element].category == "float")
    bits = min((DTYPES[f.element].bits for f in lossy), default=32)
    if bits >= 32:
        return Thresholds(max_kl=1e-6, max_layer_error=1e-3, max_error=1e-2)
    if bits >= 16:
        return Thresholds(max_kl=0.02, max_layer_error=0.1)
    return Thresholds(max_kl=0.5 if bits >= 8 else 2.0, max_layer_error=0.5 if bits >= 8 else 0.9)


def saved_accuracy(folder: Path) -> Accuracy | None:
    """What `verify` last measured for this very result."""
    return read_finding(folder, ACCURACY_FILE, Accuracy)
