"""Digests of the code that a point runs: Batchline's, the libraries', and a user's modules."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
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
MAX_FOLLOWED_FILES = 200  # an installed package with more counts as a library
INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:  # whatever reads it gives the cause
        return "unreadable"


def own_code() -> dict[str, str]:
    """Return a digest of each of Batchline's files, as this process has loaded it or would."""
    loaded = _loaded_code()
    return {name: loaded.get(path) or file_digest(path) for name, path in _own_files().items()}


def edited_since(snapshot: Mapping[str, str], starts_ranks: bool) -> list[str]:
    """Return the files that this process uses in another state than `snapshot` has.

    An edit to a module that is already loaded, or that never is, changes nothing here. Data files
    are read anew by each point, and ranks load every module anew.
    """
    loaded = _loaded_code()
    edited = []
    for name, path in _own_files().items():
        in_use = [loaded[path]] if path in loaded else []
        if starts_ranks or path.suffix != ".py":
            in_use.append(file_digest(path))
        if any(content != snapshot.get(name) for content in in_use):
            edited.append(name)
    return edited


def _own_files() -> dict[str, Path]:
    files = {}
    for package in OWN_PACKAGES:
        for root in _top_level(package).values():
            for path in _files_under(root, OWN_SUFFIXES):
                files[f"{package}/{path.relative_to(root).as_posix()}"] = path
    return {name: path for name, path in files.items() if not name.startswith(DECIDE_NO_FIGURE)}


def _loaded_code() -> dict[Path, str]:
    return {
        path: _digest_when_first_seen(module, path)
        for name, module, path in _loaded_modules()
        if name in OWN_PACKAGES
    }


@cache
def _digest_when_first_seen(module: ModuleType, path: Path) -> str:
    return file_digest(path)


def _loaded_modules() -> Iterator[tuple[str, ModuleType, Path]]:
    """Yield each loaded module that has a file, after the name of its top package."""
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        if spec and spec.has_location:
            yield name.partition(".")[0], module, Path(spec.origin)


def libraries(simulated: bool) -> Inputs:
    names = LIBRARIES if simulated else (*LIBRARIES, *RUNTIME_LIBRARIES)
    return {"Python": digest(sys.version)} | {name: _library_digest(name) for name in names}


@cache
def _library_digest(name: str) -> str:
    """Use its version and its files' sizes, since reading gigabytes would delay every job."""
    versions = [distribution.version for distribution in metadata.distributions(name=name)]
    sizes = [
        (path.relative_to(root), path.stat().st_size)
        for root in _top_level(name).values()
        for path in _files_under(root, CODE_SUFFIXES)
    ]
    return digest([versions[:1], sizes])


def users_code(sources: Iterable[str]) -> Inputs:
    """Digest these files or modules and all that they import, without running any of it."""
    inputs: Inputs = {}
    pending: list[str | Path] = [
        Path(source).expanduser() if source.endswith(".py") else source for source in sources
    ]
    seen: set[str | Path] = set()
    while pending:
        source = pending.pop()
        if source in seen:
            continue
        seen.add(source)
        if isinstance(source, Path):
            inputs[str(source.resolve())] = content = file_digest(source)
            pending += _imports_of(source.resolve(), content)
            continue
        package, *parts = source.split(".")
        if package in OWN_PACKAGES:
            continue
        if _is_library(package):
            inputs[package] = _library_digest(package)
            continue
        for file, folder in _top_level(package).items():
            if not _is_standard(file):
                pending += _files_along(file, folder, parts)
    return inputs


def users_loaded_files() -> set[Path]:
    """Return the loaded modules that are not installed. It finds imports by a computed name."""
    return {
        path.resolve()
        for name, _, path in _loaded_modules()
        if name not in (*OWN_PACKAGES, *LIBRARIES, *RUNTIME_LIBRARIES)
        and not (_is_installed(path) or _is_standard(path))
        and path.is_file()
    }


def _imports_of(path: Path, content: str) -> list[str | Path]:
    found: list[str | Path] = []
    for level, name in _names_in(path, content):
        if level is None:  # a file's name, as runpy and importlib take it
            found += [file for file in (Path(name), path.parent / name) if file.is_file()]
        elif level == 0:
            found.append(name)
        elif level <= len(path.parents):
            folder = path.parents[level - 1]
            found += _files_along(folder / "__init__.py", folder, name.split("."))
    return found


@lru_cache(maxsize=4096)
def _names_in(path: Path, content: str) -> list[tuple[int | None, str]]:
    """Return each import anywhere in the file, with its leading dots. `content` keys the cache."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # it is compiled, or its loader gives the cause
        return []
    names: list[tuple[int | None, str]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [(0, alias.name) for alias in node.names]
            case ast.ImportFrom():
                prefix = f"{node.module}." if node.module else ""
                names += [(node.level, prefix + alias.name) for alias in node.names]
            case ast.Constant(value=str(text)) if text.endswith(".py") and len(text) < 256:
                names.append((None, text))
    return names


def _files_along(top: Path, folder: Path, parts: list[str]) -> list[Path]:
    """Return the files that importing a dotted name runs, from its top package down."""
    files = [top]
    for part in parts:
        files += [folder / f"{part}.py", folder / part / "__init__.py"]
        files += folder.glob(f"{part}.*so")
        folder /= part
    return [file for file in files if file.is_file()]


def _top_level(name: str) -> dict[Path, Path]:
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


@cache
def _is_library(name: str) -> bool:
    return name in (*LIBRARIES, *RUNTIME_LIBRARIES) or any(
        _is_installed(root) and len(_files_under(root, CODE_SUFFIXES)) > MAX_FOLLOWED_FILES
        for root in _top_level(name).values()
    )


def _files_under(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    files = (path for suffix in suffixes for path in root.rglob(f"[!.]*{suffix}"))
    return sorted(files, key=str)


def _is_installed(path: Path) -> bool:
    return not INSTALL_FOLDERS.isdisjoint(path.parts)


def _is_standard(path: Path) -> bool:
    return path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(path)
