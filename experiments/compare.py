"""python experiments/compare.py FIRST SECOND. docs/results.md describes it."""

import sys

from batchline_lab.compare import main

if __name__ == "__main__":
    sys.exit(main())
