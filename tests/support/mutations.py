"""Seeded damage to text and to JSON-like data, and the rule that every reader is held to."""

import json
import random
import signal
import traceback
from contextlib import contextmanager

from workbench.core import WorkbenchError

ODD_VALUES = (
    *(None, True, 0, 1, -1, 3, 7, 2**31, 2**62, 2**70, 10**400, 0.5, -1e300, 1e308, 1e-320),
    *("", " ", "x", "../outside", "/outside", "\0", "\x1b[2J[/b]", "\ud800", "é" * 300, "int4"),
    *("bool", "complex64", "1e99", "nan", [], [0], [[]], [1] * 70, ["x"], {}, {"x": 1}),
)
ODD_TEXT = (*"\0\n\t \"'\\,;:=%*/()[]{}.-+_#eExX09²٣µ\ud800", "**", "9" * 5000, "1e999", "nan")
PATIENCE_SECONDS = 30


def _places(node, path=()):
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        yield (*path, key), value
        if isinstance(value, dict | list):
            yield from _places(value, (*path, key))


def mutants(data, count, seed=0):
    """(what changed, a copy) with one field changed or dropped. Kinds of field take turns."""
    rng, text, kinds = random.Random(seed), json.dumps(data), {}
    for path, value in _places(data):
        kind = tuple(key if isinstance(key, str) and "." not in key else "*" for key in path)
        kinds.setdefault(kind, []).append((path, value))
    order = rng.sample(list(kinds.values()), len(kinds))
    for turn in range(count):
        alike = order[turn % len(order)]
        path, old = rng.choice(alike)
        holder = copy = json.loads(text)
        for key in path[:-1]:
            holder = holder[key]
        same_type = [value for value in ODD_VALUES if type(value) is type(old)]
        choices = rng.choice([same_type, same_type, [v for _, v in alike], ODD_VALUES, []])
        if choices:
            new = holder[path[-1]] = rng.choice(choices)
            yield f"{path} = {ascii(new)[:60]}", copy
        else:
            del holder[path[-1]]
            yield f"{path} dropped", copy


def garbled(text, count, seed=0):
    """(what changed, a copy) with pieces put in, cut out or repeated."""
    rng = random.Random(seed)
    for _ in range(count):
        copy = text
        for _ in range(rng.choice((1, 1, 2, 3))):
            start = rng.randrange(len(copy) + 1)
            end = start + rng.choice((0, 0, 1, 2, 8, len(copy)))
            piece = rng.choice((*ODD_TEXT, "", "", "", copy[start:end][:20] * 300))
            copy = copy[:start] + piece + copy[end:]
        yield ascii(copy[max(start - 40, 0) : start + 40]), copy


class _Hang(BaseException):
    pass


@contextmanager
def _deadline():
    def ring(*_):
        raise _Hang

    previous = signal.signal(signal.SIGALRM, ring)
    signal.alarm(PATIENCE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def assert_only_our_error(read, cases):
    """Every case is read or refused, and some are refused. Faults are listed once per line."""
    faults, refused = {}, 0
    for change, case in cases:
        try:
            with _deadline():
                read(case)
        except WorkbenchError:
            refused += 1
        except (Exception, _Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "/src/workbench/" in frame.filename] or frames
            place = f"{ours[-1].filename.rpartition('/workbench/')[2]}:{ours[-1].lineno}"
            faults.setdefault(place, f"{place} {ascii(error)[:120]} from {change}")
    assert not faults, "\n".join(faults.values())
    assert refused
