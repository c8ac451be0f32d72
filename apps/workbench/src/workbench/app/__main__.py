"""`python -m workbench.app` is the `workbench` command."""

import sys

from workbench.app.main import main

if __name__ == "__main__":
    sys.exit(main())
