"""Reads files from local clones of the publishers' repositories, and reads the prepared tables."""

import csv
import io
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

# The command's flag for each, and its name on GitHub.
REPOSITORIES = {
    "azure": "Azure/AzurePublicDataset",
    "vidur": "microsoft/vidur",
    "mooncake": "kvcache-ai/Mooncake",
    "sarathi": "microsoft/sarathi-serve",
    "aiconfigurator": "ai-dynamo/aiconfigurator",
    "argonne": "argonne-lcf/LLM-Inference-Bench",
    "llmservingsim": "casys-kaist/LLMServingSim",
}
Record = TypeVar("Record")
RTX4090_FOLDER = "gpu/replay/RTX4090_llama31_8b"
AIC_COMMIT = "095f58a51c4ca8e61b66ec108d86f223f8d559ce"


class Source(NamedTuple):
    publisher: str
    commit: str
    path: str

    def read_working_tree(self, clone: Path) -> bytes:
        return (clone / self.path).read_bytes()

    def read_committed(self, clone: Path) -> bytes:
        """Return the file at its commit, whatever is checked out or edited in the clone."""
        if self._git(clone, "cat-file", "-e", f"{self.commit}^{{commit}}").returncode:
            raise ValueError(
                f"{clone} is not a git clone that holds commit {self.commit} of "
                f"{REPOSITORIES[self.publisher]}: fetch it as docs/data.md shows"
            )
        shown = self._git(clone, "cat-file", "blob", f"{self.commit}:{self.path}")
        if shown.returncode:
            raise ValueError(f"{clone}: {shown.stderr.decode(errors='replace').strip()}")
        return shown.stdout

    @staticmethod
    def _git(clone: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        # A partial clone would fetch what it lacks. With no protocol allowed, it cannot.
        offline = os.environ | {"GIT_ALLOW_PROTOCOL": ""}
        return subprocess.run(["git", "-C", clone, *arguments], capture_output=True, env=offline)


class Recipe(NamedTuple):
    """A recipe makes one file. `convert` takes the bytes of each source, in order."""

    target: str
    sources: tuple[Source, ...]
    convert: Callable[..., bytes] = bytes  # a plain copy


def require_columns(present: Iterable[str], needed: Iterable[str], source: Source) -> None:
    if missing := sorted(set(needed) - set(present)):
        raise ValueError(f"{source.path} has no column {', '.join(missing)}")


def numbered_rows(
    content: bytes, columns: Iterable[str], source: Source
) -> dict[int, dict[str, str]]:
    """Return a CSV file's rows by line number."""
    reader = csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""), restval="")
    require_columns(reader.fieldnames or [], columns, source)
    return {reader.line_num: row for row in reader}  # noqa: B035 (it advances with each row)


def as_csv(columns: Sequence[str], rows: Sequence[Mapping[str, object]]) -> bytes:
    if not rows:
        raise ValueError("the source has none of the rows that this subset takes")
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def read_records(path: Path, kind: type[Record]) -> list[Record]:
    """Read a CSV file as typed records. Empty cells count as absent; other columns are ignored."""
    adapter = TypeAdapter(kind)
    records = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        for cells in reader:
            filled = {column: cell for column, cell in cells.items() if cell}
            try:
                records.append(adapter.validate_python(filled))
            except ValidationError as error:
                raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    return records


def aic_source(path: str) -> Source:
    return Source("aiconfigurator", AIC_COMMIT, f"aic-core/src/aiconfigurator_core/{path}")


def gpu_name(system: str) -> str:
    return system.upper().replace("_", "-")
