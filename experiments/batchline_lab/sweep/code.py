"""Digests of the code that decides a point's figures: Batchline's, libraries' and the user's.

What a user's policy or kernel file depends on is found without running any of it.
"""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from batchline_lab.results.record import OWN_PACKAGES, Inputs, digest

OWN_SUFFIXES = (".py", ".json", ".txt")
DECIDE_NO_FIGURE = (
    "batchline/serving/",
    "batchline_lab/results/",
    "batchline_lab/compare.py",
    "batchline_lab/report.py",
    "batchline_lab/sweep/publish.py",
    "batchline_lab/simulation/fitting/",
    "batchline_lab/simulation/public_data/",
    "batchline_lab/simulation/validation/",
)
LIBRARIES = ("numpy", "scipy", "tokenizers")
RUNTIME_LIBRARIES = (
    *("torch", "triton", "numba", "llvmlite"),
    *("transformers", "safetensors", "einops", "flash_attn"),
)
CODE_SUFFIXES = (".py", ".so")

MAX_FOLLOWED_FILES = 200  # an installed package with more counts as a library
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class FileState(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int  # every write moves it, and no program can set it back


def file_state(path: Path) -> FileState | None:
    try:
        status = path.stat()
    except OSError:  # whatever reads it gives the cause
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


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
        for file in _files_under(root, OWN_SUFFIXES):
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
    return {package: root for package in OWN_PACKAGES for root in _top_level(package).values()}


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
    return {"Python": digest(sys.version)} | {name: _library_digest(name) for name in names}


@cache
def _library_digest(name: str) -> str:
    """Digest a library's version and file sizes, since reading gigabytes would delay every job."""
    versions = [distribution.version for distribution in metadata.distributions(name=name)]
    sizes = [
        (file, os.path.getsize(f"{root}/{file}"))
        for root in _top_level(name).values()
        for file in _files_under(root, CODE_SUFFIXES)
    ]
    return digest([versions[:1], sizes])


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


def _files_under(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Return the paths of the files with these suffixes, from `root`, without hidden copies."""
    files = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        prefix = f"{folder}/".removeprefix(f"{root}/")
        files += [prefix + name for name in names if name.endswith(suffixes) and name[0] != "."]
    return sorted(files)


@dataclass
class UsersCode:
    inputs: Inputs = field(default_factory=dict)  # of each module and library
    variables: set[str] = field(default_factory=set)  # that it reads from the environment
    named_files: set[Path] = field(default_factory=set)  # that it may read, or write


@dataclass
class Mentions:
    """The modules, environment variables and strings that one source file names."""

    imports: list[tuple[int, str]] = field(default_factory=list)  # after their leading dots' count
    variables: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)


def read_users_code(sources: Iterable[str]) -> UsersCode:
    """Follow these files or modules through all that they import."""
    found = UsersCode()
    pending: list[str | Path] = [
        Path(source).resolve() if source.endswith(".py") else source for source in sources
    ]
    seen: set[str | Path] = set()
    while pending:
        source = pending.pop()
        if source not in seen:
            seen.add(source)
            pending += (
                _read_file(source, found) if isinstance(source, Path) else _find(source, found)
            )
    return found


def users_loaded_files() -> set[Path]:
    """Return the loaded modules that are not installed. It finds imports by a computed name."""
    known = {*OWN_PACKAGES, *LIBRARIES, *RUNTIME_LIBRARIES}
    files = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in known or not isinstance(module, ModuleType):
            continue
        spec = vars(module).get("__spec__")
        if spec and spec.has_location and not _is_installed(spec.origin):
            files.add(Path(spec.origin))
    return {file.resolve() for file in files if not _is_standard(file) and file.is_file()}


def _find(module: str, found: UsersCode) -> list[Path]:
    package, *parts = module.split(".")
    if package in OWN_PACKAGES:
        return []
    if _is_library(package):
        found.inputs[package] = _library_digest(package)
        return []
    tops = {file: folder for file, folder in _top_level(package).items() if not _is_standard(file)}
    return [file for top, folder in tops.items() for file in _files_along(top, folder, parts)]


def _read_file(path: Path, found: UsersCode) -> list[str | Path]:
    """Add the file to `found`, and return the modules and files that it imports."""
    found.inputs[str(path)] = content = file_digest(path)
    mentions = _mentions(path, content)
    imported: list[str | Path] = []
    for level, name in mentions.imports:
        if level == 0:
            imported.append(name)
        elif level <= len(path.parents):
            folder = path.parents[level - 1]
            imported += _files_along(folder / "__init__.py", folder, name.split("."))
    if not _is_installed(path):
        found.variables |= mentions.variables
        named = files_named(mentions.strings, beside=path.parent)
        found.named_files |= named
        imported += [file for file in named if file.suffix == ".py"]  # as runpy takes them
    return imported


def files_named(texts: Iterable[str], beside: Path) -> set[Path]:
    paths = (folder / text for text in texts for folder in (Path(), beside))
    return {path.resolve() for path in paths if os.path.isfile(path)}


@lru_cache(maxsize=4096)
def _mentions(path: Path, content: str) -> Mentions:
    """Parse a file once for each `content` that it is seen with."""
    mentions = Mentions()
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # it is compiled, or its loader gives the cause
        return mentions
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                mentions.imports += [(0, alias.name) for alias in node.names]
            case ast.ImportFrom():
                prefix = f"{node.module}." if node.module else ""
                mentions.imports += [(node.level, prefix + alias.name) for alias in node.names]
            case ast.Constant(value=str(text)):
                mentions.strings.add(text)
            case (
                ast.Call(func=reader, args=[ast.Constant(value=str(name)), *_])
                | ast.Subscript(value=reader, slice=ast.Constant(value=str(name)))
                | ast.Compare(left=ast.Constant(value=str(name)), comparators=[reader])
            ) if ast.unparse(reader).endswith(("environ", "environ.get", "getenv")):
                mentions.variables.add(name)
    return mentions


def _files_along(top: Path, folder: Path, parts: list[str]) -> list[Path]:
    """Return the files that importing a dotted name runs, from its top package down."""
    files = [top]
    for part in parts:
        files += [folder / f"{part}.py", folder / part / "__init__.py"]
        files += folder.glob(f"{part}.*so")
        folder /= part
    return [file.resolve() for file in files if file.is_file()]


@cache
def _is_library(name: str) -> bool:
    return name in (*LIBRARIES, *RUNTIME_LIBRARIES) or any(
        _is_installed(root) and len(_files_under(root, CODE_SUFFIXES)) > MAX_FOLLOWED_FILES
        for root in _top_level(name).values()
    )


def _is_installed(path: str | Path) -> bool:
    return "site-packages" in str(path) or "dist-packages" in str(path)


def _is_standard(path: Path) -> bool:
    return str(path).startswith(f"{STANDARD_LIBRARY}/") and not _is_installed(path)
