"""Runs the kernel tests with the oldest and the newest torch and triton that pyproject.toml allows.

Each pair has its own environment in .venvs/, which is kept. Other arguments go to pytest.
"""

import argparse
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("torch", "triton")
BOUNDS = {"oldest": ">=", "newest": "<="}


def pins(end: str) -> list[str]:
    """Return the requirements that hold torch and triton at one end of their ranges."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = "\n".join(project["dependencies"])
    found = []
    for package in PACKAGES:
        bound = re.search(rf"^{package}\b[^;\n]*{BOUNDS[end]}([\d.]+)", requirements, re.MULTILINE)
        if bound is None:
            sys.exit(f"pyproject.toml must bound {package} with {BOUNDS[end]}")
        found.append(f"{package}=={bound[1]}")
    return found


def install(end: str) -> Path:
    """Build or update the environment of one end, and return its Python."""
    folder = ROOT / ".venvs" / end
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=True)
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    others = [line for line in constraints if line.partition("==")[0] not in PACKAGES]
    (folder / "constraints.txt").write_text("\n".join([*pins(end), *others]))
    pip = [str(python), "-m", "pip", "install", "--quiet"]
    arguments = ["--constraint", str(folder / "constraints.txt"), "--editable", ".[dev]"]
    subprocess.run([*pip, *arguments], cwd=ROOT, check=True)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=list(BOUNDS), help="leave out the other environment")
    arguments, pytest_arguments = parser.parse_known_args()

    passed = {}
    for end in [arguments.only] if arguments.only else BOUNDS:
        print(f"{end}: {' '.join(pins(end))}", flush=True)
        pytest = [str(install(end)), "-m", "pytest", "--override-ini", "testpaths=tests/kernels"]
        pytest += ["-m", "not slow"]  # a later -m replaces it
        passed[end] = subprocess.run([*pytest, *pytest_arguments], cwd=ROOT).returncode == 0
    for end, has_passed in passed.items():
        print(f"{end}: {' '.join(pins(end))}: {'passed' if has_passed else 'FAILED'}")
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
