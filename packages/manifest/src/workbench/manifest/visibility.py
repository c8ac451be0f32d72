"""Which keys a query sees, and what attending to them costs."""

from msgspec import Struct

NO_LIMIT = -1
SOFTMAX_FLOPS = 5
SOFTCAP_FLOPS = 3


class Visible(Struct, frozen=True):
    """What the queries of one request see, for one head."""

    scores: int
    queries: int
    """Those that see any key."""
    keys: range
    """Those that any query sees."""


def visible(queries: int, keys: int, left: int = NO_LIMIT, right: int = NO_LIMIT) -> Visible:
    """The queries are the last positions of the keys, and see so far to each side."""
    left, right = (queries + keys if side == NO_LIMIT else side for side in (left, right))
    first = max(keys - queries, -right)  # the first position that sees a key
    if not keys or first >= keys:
        return Visible(0, 0, range(0))
    seeing = keys - first
    hidden_before = _triangle(keys - 1 - left) - _triangle(first - 1 - left)
    hidden_after = _triangle(seeing - 1 - right)
    scores = seeing * keys - hidden_before - hidden_after
    return Visible(scores, seeing, range(max(first - left, 0), keys))


def _triangle(side: int) -> int:
    return side * (side + 1) // 2 if side > 0 else 0


def attention_flops(
    scores: int, queries: int, key_width: int, value_width: int, softcap: bool = False
) -> int:
    """Two products and a softmax for each score, and one division of each query's output."""
    per_score = 2 * key_width + 2 * value_width + SOFTMAX_FLOPS + SOFTCAP_FLOPS * softcap
    return scores * per_score + queries * value_width
