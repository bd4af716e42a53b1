"""A trace file as a stream of text, however it was saved, and the error that refuses one."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchline.checks import SettingError

MAX_CHARACTERS = 2**30  # read from one file, after decompression
MAX_RECORD_CHARACTERS = 2**24  # in one line of a CSV, or one JSON record
MIN_LINE_COST = 128  # of MAX_CHARACTERS, so that a flood of empty lines ends quickly too
MAX_QUOTED_CHARACTERS = 200
TOO_LARGE = "at most 1 GiB and 8 million lines are read; set workload.num_requests to take a slice"
GZIP_SIGNATURE = b"\x1f\x8b"
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "a workbook",
}
COMMENT_OPENINGS = ("#", "//")

Row = tuple[int, tuple[str, ...], Sequence[object]]  # its first line, its columns' names, its cells


class TraceError(SettingError):
    """The message may be stored and shared, so whatever comes from the file goes in a note."""

    def __init__(self, cause: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
        self.column = column

    def quoting(self, what: str, content: object) -> "TraceError":
        self.add_note(f"{what}: {repr(content)[:MAX_QUOTED_CHARACTERS]}")
        return self

    def locate(self, path: Path) -> None:
        """Put the place in front of the message, and drop any earlier error, which may quote."""
        line = f", line {self.line}" if self.line else ""
        column = f", column {self.column}" if self.column else ""
        self.args = (f"workload.path={path}{line}{column}: {self}",)
        self.__context__ = None


class Source:
    def __init__(self, text: io.TextIOBase, opening: str) -> None:
        self.opening = opening  # the first characters, which have not been consumed
        self.delimiter = ","  # a CSV's, once its header is found
        self._text = text
        self._characters = 0

    def lines(self) -> Iterator[str]:
        number = 1
        while line := self._text.readline(MAX_RECORD_CHARACTERS):
            if len(line) == MAX_RECORD_CHARACTERS:
                cause = f"a line may hold at most {MAX_RECORD_CHARACTERS:,} characters"
                raise TraceError(cause, number)
            self._count(max(len(line), MIN_LINE_COST))
            yield line
            number += 1

    def read(self, characters: int) -> str:
        part = self._text.read(characters)
        self._count(len(part) + MIN_LINE_COST * part.count("\n\n"))
        return part

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise TraceError(TOO_LARGE)


@contextmanager
def open_source(path: Path, whole: bool) -> Iterator[Source]:
    """Bytes that are not valid text become lone surrogates, which matter only in a prompt."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if whole and path.stat().st_size > MAX_CHARACTERS:
                raise TraceError(TOO_LARGE)
            if file.peek(2).startswith(GZIP_SIGNATURE):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            head = file.read(4096)
            file.seek(0)
            if kind := NOT_TEXT.get(head[:4]):
                raise TraceError(f"this is {kind}; save it as CSV or JSONL")
            encoding = json.detect_encoding(head)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            yield Source(text, opening=head.decode(encoding, "ignore"))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged or cut off"
        raise TraceError(f"cannot be read: {cause}") from None
