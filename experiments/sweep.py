"""python experiments/sweep.py [overrides]. docs/sweeps.md lists the settings."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    environment = Path(__file__).resolve().parents[1] / ".venv"
    if find_spec("batchline") is None:  # `make setup` has run, but its environment is not active
        if not environment.is_dir() or Path(sys.prefix) == environment:
            sys.exit("error: Batchline is not installed: run `make setup`")
        python = str(environment / "bin/python")
        os.execv(python, [python, *sys.argv])

    from batchline_lab.cli import main

    sys.exit(main())
