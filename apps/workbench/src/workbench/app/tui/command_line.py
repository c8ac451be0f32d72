"""The command that makes a build."""

import shlex

from msgspec.structs import asdict

from workbench.app.tui.build import OpenBuild
from workbench.core.errors import WorkbenchError
from workbench.core.result import Settings
from workbench.core.targets import builtin_targets


def compile_command(build: OpenBuild) -> str:
    """A build keeps no paths, so a model or target from a file that was not typed here has none."""
    result, target = build.result, build.result.target
    if result.source.kind == "plena":
        raise WorkbenchError(f"{result.model} came from PLENA's compiler, not from a command")
    is_named = result.source.kind in ("preset", "hub")
    is_builtin = builtin_targets().get(target.name) == target
    named = {
        "model": result.model if is_named else f"path/to/{result.model}",
        "target": target.name if is_builtin else f"path/to/{target.name}.toml",
    } | build.typed
    words = ["workbench", "compile", named["model"], "--target", named["target"]]
    defaults = asdict(Settings())
    for name, value in asdict(result.requested).items():
        flag = name.replace("_", "-")
        if value is False:
            words.append(f"--no-{flag}")
        elif value != defaults[name]:
            for each in value if isinstance(value, tuple) else [value]:
                words += [f"--{flag}", str(each)]
    return shlex.join(words)
