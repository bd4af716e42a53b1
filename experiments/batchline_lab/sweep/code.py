"""Digests of Batchline's own code, and of the libraries that decide a point's figures."""

import hashlib
import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from batchline_lab.results.versions import OWN_PACKAGES, Inputs, digest

OWN_SUFFIXES = (".py", ".json", ".txt")
DECIDE_NO_FIGURE = (
    "batchline/serving/",
    "batchline_lab/results/",
    "batchline_lab/compare.py",
    "batchline_lab/report.py",
    "batchline_lab/sweep/publish.py",
)
LIBRARIES = ("numpy", "scipy", "tokenizers")
RUNTIME_LIBRARIES = (
    *("torch", "triton", "numba", "llvmlite"),
    *("transformers", "safetensors", "einops", "flash_attn"),
)
CODE_SUFFIXES = (".py", ".so")


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:  # whatever reads it gives the cause
        return "unreadable"


def own_code() -> dict[str, str]:
    """Return a digest of each of Batchline's files, as this process has loaded it or would."""
    loaded = _loaded_code()
    digests = {}
    for package, root in _own_roots().items():
        for file in files_under(root, OWN_SUFFIXES):
            name = f"{package}/{file}"
            if not name.startswith(DECIDE_NO_FIGURE):
                digests[name] = loaded.get(name) or file_digest(root / file)
    return digests


def edited_since(snapshot: Mapping[str, str], starts_ranks: bool) -> list[str]:
    """Return the files that this process uses in another state than `snapshot` has.

    An edit to a module that is already loaded, or that never is, changes nothing here. Data files
    are read anew by each point, and ranks load every module anew.
    """
    loaded = _loaded_code()
    roots = _own_roots()
    edited = []
    for name, content in snapshot.items():
        package, _, file = name.partition("/")
        is_read_anew = starts_ranks or not name.endswith(".py")
        on_disk = file_digest(roots[package] / file) if is_read_anew else content
        if on_disk != content or loaded.get(name, content) != content:
            edited.append(name)
    return edited


def _own_roots() -> dict[str, Path]:
    return {package: root for package in OWN_PACKAGES for root in top_level(package).values()}


def _loaded_code() -> dict[str, str]:
    loaded = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in OWN_PACKAGES and module.__file__:
            ending = "/__init__.py" if hasattr(module, "__path__") else ".py"
            loaded[name.replace(".", "/") + ending] = _digest_when_first_seen(module)
    return loaded


@cache
def _digest_when_first_seen(module: ModuleType) -> str:
    return file_digest(Path(module.__file__ or ""))


def libraries(simulated: bool) -> Inputs:
    names = LIBRARIES if simulated else (*LIBRARIES, *RUNTIME_LIBRARIES)
    return {"Python": digest(sys.version)} | {name: library_digest(name) for name in names}


@cache
def library_digest(name: str) -> str:
    """Use its version and its files' sizes, since reading gigabytes would delay every job."""
    versions = [distribution.version for distribution in metadata.distributions(name=name)]
    sizes = [
        (file, os.path.getsize(f"{root}/{file}"))
        for root in top_level(name).values()
        for file in files_under(root, CODE_SUFFIXES)
    ]
    return digest([versions[:1], sizes])


def top_level(name: str) -> dict[Path, Path]:
    """Map a top-level module's file to its folder. A lone module is its own folder."""
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return {}
    if spec is None:
        return {}
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if spec.has_location and spec.origin:
        return {Path(spec.origin): folders[0] if folders else Path(spec.origin)}
    return {folder / "__init__.py": folder for folder in folders}  # a namespace package


def files_under(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return their paths from `root`, without an editor's hidden copies."""
    files = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        prefix = f"{folder}/".removeprefix(f"{root}/")
        files += [prefix + name for name in names if name.endswith(suffixes) and name[0] != "."]
    return sorted(files)
