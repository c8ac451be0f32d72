"""Built-in models: short lists of hyperparameters, which need no network."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct


class Preset(Struct, frozen=True):
    """`hub_id` is the checkpoint that the figures describe, and where its weights come from."""

    name: str
    hub_id: str
    description: str
    config: dict[str, Any]


@cache
def presets() -> dict[str, Preset]:
    """The built-in models, by name."""
    tables = tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))
    return {
        name: Preset(name, table.pop("hub_id"), table.pop("description"), table)
        for name, table in tables.items()
    }
