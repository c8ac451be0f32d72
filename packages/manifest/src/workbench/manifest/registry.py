"""The table of entries: those in `families/`, and those that users register."""

from functools import cache
from importlib import import_module
from pathlib import Path

from workbench.core.errors import WorkbenchError, unknown
from workbench.manifest.spec import Entry
from workbench.manifest.validation import validate

USER_FAMILY = "user"
_registered: dict[str, Entry] = {}


@cache
def _built_in() -> dict[str, tuple[str, Entry]]:
    """Each entry that a module of `families` holds, with that module's name."""
    found: dict[str, tuple[str, Entry]] = {}
    for path in sorted(Path(__file__).with_name("families").glob("[a-z]*.py")):
        for value in vars(import_module(f"{__package__}.families.{path.stem}")).values():
            if isinstance(value, Entry):
                found.setdefault(value.name, (path.stem, value))
    return found


def entries() -> tuple[Entry, ...]:
    """Every entry, family by family, then users' own."""
    return (*(value for _, value in _built_in().values()), *_registered.values())


def find_entry(name: str) -> Entry | None:
    built_in = _built_in().get(name)
    return built_in[1] if built_in else _registered.get(name)


def entry(name: str) -> Entry:
    found = find_entry(name)
    if found is None:
        names = (value.name for value in entries())
        raise unknown("op", name, names, "'workbench manifest list' lists all")
    return found


def is_built_in(name: str) -> bool:
    return name in _built_in()


def family(name: str) -> str:
    """The family that an op belongs to: the name of its module, or "user"."""
    return _built_in()[name][0] if is_built_in(name) else USER_FAMILY


def register(new: Entry) -> None:
    """Add a user's entry for this process. It replaces an earlier one of theirs of that name."""
    if is_built_in(new.name):
        raise WorkbenchError(f"{new.name} is a built-in op; give your entry another name")
    if faults := validate(new):
        raise WorkbenchError(str(faults[0]))
    _registered[new.name] = new


def unregister(name: str) -> None:
    """Remove a user's entry, if there is one of that name."""
    _registered.pop(name, None)
