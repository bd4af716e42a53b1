"""Keeps compiled code in the folder that Numba picks. A fault here costs only a compilation.

Numba's own files will not do. They have no checksum, they miss a change to a file that a kernel
draws on, and two processes that compile at once can file one kernel under another's number.
"""

import hashlib
import pickle
import sys
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES + f"{numba.__version__} {llvmlite.__version__}".encode())


def keep_on_disk(compiled: Any) -> Any:
    """Take the place of `cache=True`, for a Numba function that has not been compiled yet."""
    try:
        compiled._cache = _Cache(compiled.__wrapped__)
    except RuntimeError:
        _warn("no folder for them can be written")
    return compiled


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path), function)

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError as error:
            _warn(f"{self.cache_path}: {error.strerror}")


class _Files:
    """One file for each signature and CPU, which holds a checksum and then the code."""

    def __init__(self, folder: Path, function: Callable[..., None]) -> None:
        self._folder = folder
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load(self, key: Any) -> Any:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, code = content[: _VERSION.digest_size], content[_VERSION.digest_size :]
        return pickle.loads(code) if checksum == _checksum(path, code) else None

    def save(self, key: Any, reduced: Any) -> None:
        path = self._path(key)
        code = dumps(reduced)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            unfinished.write_bytes(_checksum(path, code) + code)
            unfinished.replace(path)
        finally:
            with suppress(OSError):
                unfinished.unlink()

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(f"{self._name} {key} {sys.implementation.cache_tag}".encode())
        return self._folder / f"{digest.hexdigest()[:32]}.nbc"


def _checksum(path: Path, code: bytes) -> bytes:
    """Return a digest of the code that also covers our sources, the compiler and the key."""
    checksum = _VERSION.copy()
    checksum.update(path.name.encode() + code)
    return checksum.digest()


def _warn(cause: str) -> None:
    warnings.warn(
        f"the CPU kernels cannot be kept on disk, so each process compiles them ({cause}); "
        "set NUMBA_CACHE_DIR to a folder that can be written",
        stacklevel=1,
    )
