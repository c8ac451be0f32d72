"""One module for each command: `weight_manifest.py` is `workbench weight-manifest`.

A module has a function `command`, or a Typer `app` for a group. `workbench --help` imports them
all, so each imports what is slow inside its function.
"""
