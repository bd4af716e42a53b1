"""Whatever is wrong with the compiled kernels on disk, they are compiled again."""

import errno
from pathlib import Path

import numba
import pytest
from numba.core import caching

from batchline_kernels.cpu.disk_cache import keep_on_disk


def double(x):
    return 2 * x


def start():
    """Return the function as a new process would have it."""
    return keep_on_disk(numba.njit(double))


def is_loaded_from_disk():
    function = start()
    assert function(21) == 42
    return bool(function.stats.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        caching.CacheImpl, "_locator_classes", [caching.CacheImpl._locator_classes[0]]
    )
    return tmp_path


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:2000] + bytes([content[2000] ^ 1]) + content[2001:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    assert not is_loaded_from_disk()
    (path,) = folder.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded_from_disk(), is_loaded_from_disk()] == [False, True]


def test_code_for_one_signature_never_runs_for_another(folder):
    assert (start()(2), start()(0.25)) == (4, 0.5)
    first, second = folder.glob("*/*")
    first.write_bytes(second.read_bytes())
    assert (start()(2), start()(0.25)) == (4, 0.5)


def test_no_folder_can_be_written(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(folder / "file"))
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert not is_loaded_from_disk()


def test_a_full_disk_is_left_clean(folder, monkeypatch):
    def write_bytes(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.warns(UserWarning, match="No space left"):
        assert not is_loaded_from_disk()
    assert not list(folder.glob("*/*"))
