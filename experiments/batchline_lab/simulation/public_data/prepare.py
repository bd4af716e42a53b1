"""Makes the files of every recipe whose clones are at hand, and verifies their checksums."""

import hashlib
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from batchline_lab.simulation.public_data import end_to_end, operator_tables, whole_files
from batchline_lab.simulation.public_data.sources import Source

RECIPES = (*whole_files.RECIPES, *operator_tables.RECIPES, *end_to_end.RECIPES)


def prepare(
    output: Path, clones: Mapping[str, Path], working_tree: bool, allow_different: bool
) -> bool:
    """Fill `output`, print each file's outcome, and return whether none failed."""
    read = Source.read_working_tree if working_tree else Source.read_committed
    expected = expected_checksums()
    skipped: Counter[str] = Counter()
    failed = False
    for recipe in RECIPES:
        if absent := sorted({source.publisher for source in recipe.sources} - clones.keys()):
            skipped[" and ".join(f"--{publisher}" for publisher in absent)] += 1
            continue
        try:
            sources = [read(source, clones[source.publisher]) for source in recipe.sources]
            content = recipe.convert(*sources)
            is_expected = checksum(content) == expected[recipe.target]
            if not (is_expected or allow_different):
                raise ValueError("its checksum is not the expected one (see --allow-different)")
            _save(content, output / recipe.target)
        except (OSError, ValueError) as error:
            print(f"failed     {recipe.target}: {error}", file=sys.stderr)
            failed = True
        else:
            print(f"{'verified' if is_expected else 'different':<11}{recipe.target}")
    for flags, count in skipped.items():
        print(f"skipped    {count} for want of {flags}")
    return not failed


def expected_checksums() -> dict[str, str]:
    lines = Path(__file__).with_name("checksums.txt").read_text().splitlines()
    return {target: digest for digest, target in map(str.split, lines)}


def checksum(content: bytes) -> str:
    """Return the SHA-256 with Unix line endings, since git may check out either kind."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _save(content: bytes, path: Path) -> None:
    if path.exists():
        if checksum(path.read_bytes()) != checksum(content):
            raise ValueError(f"{path} holds something else: move it away first")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_bytes(content)
    unfinished.replace(path)
