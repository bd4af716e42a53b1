"""python experiments/report.py DIR. docs/report.md describes it."""

import sys

from batchline_lab.report import main

if __name__ == "__main__":
    sys.exit(main())
