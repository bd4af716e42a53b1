"""Finds what a user's policy or kernel file depends on, without running any of it."""

import ast
import os
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType

from batchline_lab.results.versions import OWN_PACKAGES, Inputs
from batchline_lab.sweep.code import (
    CODE_SUFFIXES,
    LIBRARIES,
    RUNTIME_LIBRARIES,
    file_digest,
    files_under,
    library_digest,
    top_level,
)

MAX_FOLLOWED_FILES = 200  # an installed package with more counts as a library
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class UsersCode:
    inputs: Inputs = field(default_factory=dict)  # of each module and library
    variables: set[str] = field(default_factory=set)  # that it reads from the environment
    named_files: set[Path] = field(default_factory=set)  # that it may read, or write


@dataclass
class Mentions:
    """What one file names, anywhere in it."""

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
        found.inputs[package] = library_digest(package)
        return []
    tops = {file: folder for file, folder in top_level(package).items() if not _is_standard(file)}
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
        _is_installed(root) and len(files_under(root, CODE_SUFFIXES)) > MAX_FOLLOWED_FILES
        for root in top_level(name).values()
    )


def _is_installed(path: str | Path) -> bool:
    return "site-packages" in str(path) or "dist-packages" in str(path)


def _is_standard(path: Path) -> bool:
    return str(path).startswith(f"{STANDARD_LIBRARY}/") and not _is_installed(path)
