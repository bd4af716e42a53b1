"""A trace file as a stream of text, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchline.checks import SettingError

MAX_CHARACTERS = 2**30  # read from one file, after decompression
MAX_RECORD_CHARACTERS = 2**24  # in one line, or one item of a JSON list
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "a workbook",
}


class TraceError(SettingError):
    def __init__(
        self, path: Path, cause: str, line: int | None = None, column: str | None = None
    ) -> None:
        place = "".join(
            (f", line {line}" if line else "", f", column {column!r}" if column else "")
        )
        super().__init__(f"workload.path={path}{place}: {cause}")


class Source:
    def __init__(self, path: Path, text: io.TextIOBase, opening: str) -> None:
        self.path, self._text = path, text
        self.opening = opening  # the first characters, which have not been consumed
        self._characters = 0

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(
            iter(lambda: self._text.readline(MAX_RECORD_CHARACTERS), ""), 1
        ):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise TraceError(
                    self.path,
                    f"a line may hold at most {MAX_RECORD_CHARACTERS:,} characters",
                    number,
                )
            yield self._counted(line)

    def read(self, size: int) -> str:
        return self._counted(self._text.read(size))

    def _counted(self, text: str) -> str:
        self._characters += max(len(text), 128)  # the floor ends a flood of empty lines quickly too
        if self._characters > MAX_CHARACTERS:
            raise _too_large(self.path)
        return text


def _too_large(path: Path) -> TraceError:
    return TraceError(
        path,
        "at most 1 GiB and 8 million lines are read; set workload.num_requests to take a slice",
    )


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


@contextmanager
def open_source(path: Path, whole: bool) -> Iterator[Source]:
    """Bytes that are not valid text become lone surrogates, which matter only where a prompt holds them."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if whole and path.stat().st_size > MAX_CHARACTERS:
                raise _too_large(path)
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            head = file.read(4096)
            file.seek(0)
            if kind := NOT_TEXT.get(head[:4]):
                raise TraceError(path, f"this is {kind}; save it as CSV or JSONL")
            encoding = _encoding(head)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            yield Source(path, text, head.decode(encoding, "ignore").lstrip())
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise TraceError(
            path, f"cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from None
