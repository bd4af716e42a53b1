"""A trace file as a stream of text, however it was saved."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchline.checks import SettingError

MAX_CHARACTERS = 2**30  # read from one file, after decompression
MAX_RECORD_CHARACTERS = 2**24  # in one line, or one item of a JSON list
LEAST_LINE_COST = 128  # of MAX_CHARACTERS, so that a flood of empty lines ends quickly too
TOO_LARGE = "at most 1 GiB and 8 million lines are read; set workload.num_requests to take a slice"
GZIP_SIGNATURE = b"\x1f\x8b"
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "a workbook",
}


class TraceError(SettingError):
    def __init__(
        self, path: Path, cause: str, line: int | None = None, column: str | None = None
    ) -> None:
        place = f"workload.path={path}"
        if line:
            place += f", line {line}"
        if column:
            place += f", column {column!r}"
        super().__init__(f"{place}: {cause}")


class Source:
    def __init__(self, path: Path, text: io.TextIOBase, opening: str) -> None:
        self.path = path
        self.opening = opening  # the first characters, which have not been consumed
        self._text = text
        self._characters = 0

    def lines(self) -> Iterator[str]:
        number = 1
        while line := self._text.readline(MAX_RECORD_CHARACTERS):
            if len(line) == MAX_RECORD_CHARACTERS:
                cause = f"a line may hold at most {MAX_RECORD_CHARACTERS:,} characters"
                raise TraceError(self.path, cause, number)
            self._count(max(len(line), LEAST_LINE_COST))
            yield line
            number += 1

    def numbered_parts(self) -> Iterator[tuple[int, str]]:
        """Lines with their numbers. A long one comes in parts, since it may be a whole list."""
        number = 1
        while part := self._text.readline(MAX_RECORD_CHARACTERS):
            self._count(max(len(part), LEAST_LINE_COST) if part.isspace() else len(part))
            yield number, part
            if part.endswith("\n"):
                number += 1

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise TraceError(self.path, TOO_LARGE)


@contextmanager
def open_source(path: Path, whole: bool) -> Iterator[Source]:
    """Bytes that are not valid text become lone surrogates, which matter only in a prompt."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if whole and path.stat().st_size > MAX_CHARACTERS:
                raise TraceError(path, TOO_LARGE)
            if file.peek(2).startswith(GZIP_SIGNATURE):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            head = file.read(4096)
            file.seek(0)
            if kind := NOT_TEXT.get(head[:4]):
                raise TraceError(path, f"this is {kind}; save it as CSV or JSONL")
            encoding = json.detect_encoding(head)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            yield Source(path, text, opening=head.decode(encoding, "ignore").lstrip())
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TraceError(path, f"cannot be read: {cause}") from None
