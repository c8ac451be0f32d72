"""What the attention ops of compiled models share: the rule of a mask, and the softmax."""

from __future__ import annotations

from msgspec import Struct

from workbench.manifest import Constraint, Option, Tensor
from workbench.manifest.lazy import torch
from workbench.manifest.signature import INDEX
from workbench.manifest.visibility import NO_LIMIT, visible

MASK_OPTIONS = (
    Option("is_causal", bool, False),
    Option("window", int, None),
    Option("chunk", int, None),
)
MASK_IS_VALID = Constraint(
    "window and chunk are positive, only one is given, and chunks are causal",
    lambda c: (
        all(size is None or size > 0 for size in (c.window, c.chunk))
        and (c.chunk is None or (c.is_causal and c.window is None))
    ),
)
SINKS = Tensor("sinks", "H", optional=True, constant=True)
OPTIONAL_POSITION = Tensor("position", "", INDEX, optional=True, metadata=True)


class MaskRule(Struct, frozen=True):
    """A query sees keys fewer than `window` positions away, or those in its own `chunk`."""

    is_causal: bool
    window: int | None = None
    chunk: int | None = None

    def first_key(self, query: int) -> int:
        if self.chunk:
            return query - query % self.chunk
        return max(query - self.window + 1, 0) if self.window else 0

    def scores(self, queries: range) -> int:
        """How many keys these queries see between them, the last query being at the last key."""
        if chunk := self.chunk:

            def before(stop: int) -> int:
                whole, rest = divmod(stop, chunk)
                return (whole * chunk * (chunk + 1) + rest * (rest + 1)) // 2

            return before(queries.stop) - before(queries.start)
        reach = self.window - 1 if self.window else NO_LIMIT
        return visible(len(queries), queries.stop, reach, 0 if self.is_causal else reach).scores

    def hidden(self, queries: range, keys: range) -> torch.Tensor:
        query = torch.arange(queries.start, queries.stop)[:, None]
        key = torch.arange(keys.start, keys.stop)
        hidden = (key > query) & self.is_causal
        if self.window:
            hidden |= (query - key).abs() >= self.window
        if self.chunk:
            hidden |= query // self.chunk != key // self.chunk
        return hidden


def attention_weights(scores: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
    """Softmax over `[B, H, T, S]`. A sink takes a share and gives nothing; so does no key."""
    if sinks is None:
        return scores.softmax(-1).nan_to_num_()
    sink = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat((scores, sink), -1).softmax(-1)[..., :-1]
