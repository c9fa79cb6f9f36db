"""`python -m fqi` is the `fqi` command."""

import sys

from fqi.cli import main

if __name__ == "__main__":
    sys.exit(main())
