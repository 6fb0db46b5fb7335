"""`python -m layoutmath`."""

import sys

from layoutmath.cli import main

if __name__ == "__main__":
    sys.exit(main())
