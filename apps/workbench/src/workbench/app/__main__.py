"""The entry point of the `workbench` command, and of `python -m workbench.app`."""

import sys

from workbench.app.cli.exit_code import ExitCode


def start() -> int:
    try:  # Ctrl-C may come while the command line's libraries are still loading.
        from workbench.app.main import main

        return main()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED


if __name__ == "__main__":
    sys.exit(start())
