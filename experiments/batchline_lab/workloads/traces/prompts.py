"""Reads prompts, conversations and the hashes of prompts' blocks.

Exports often mask or cut a prompt, and keep its length.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count, pairwise

from batchline_lab.workloads.traces.names import normalise
from batchline_lab.workloads.traces.table import ABSENT, Column
from batchline_lab.workloads.traces.values import parse_ids

MASKED = "redacted|masked|omitted|removed|deleted|hidden|scrubbed|anonymi[sz]ed|withheld|private"
PLACEHOLDER = re.compile(
    rf"\W*((prompt|content|text|pii)[ _])?({MASKED}|placeholder|n/a|null|none|nan)"
    r"([ _:](prompt|content|text|pii|by|for|\d)[\w ]{0,30})?\W*"
    r"|[*#█.…_?-]+|x{3,}|<[\w ]{1,20}>|\[[\w ]{1,20}\]|(\w+:)?[0-9a-f-]{32,128}",
    re.IGNORECASE,
)
MAX_PLACEHOLDER_CHARACTERS = 140
ID_LIST = re.compile(r"\s*\[\s*\d[\d\s,]*\]\s*")
MIN_BYTES_PER_TOKEN = 2
MAX_BYTES_PER_TOKEN = 12
TEMPLATE_TOKENS = 8  # that a server may have added to the text
SPECIAL_TOKENS = 2  # that a list of ids may lack
ASKERS = ("human", "user")

Prompt = str | tuple[int, ...] | None

SIZES = [2**power for power in range(15)]
MIN_SHARE = 0.9  # of rows that a size must fit
DISTINCT_SEEDS = 2**63  # that SyntheticPrompt tells apart

Hashes = tuple[int, ...]


def read_prompts(
    columns: dict[str, Column], lengths: list[int | None], remarks: list[str]
) -> list[Prompt]:
    """Return each row's ids, or else its text. None stands for random tokens of its length."""
    prompts: list[Prompt] = [None] * len(lengths)
    for field in ("prompt_ids", "prompt"):
        column = columns.get(field)
        if column is None:
            continue
        parse = parse_ids if field == "prompt_ids" else _text_parser(column, lengths, remarks)
        for row, (cell, length) in enumerate(zip(column.cells, lengths, strict=True)):
            if prompts[row] or cell is ABSENT:
                continue
            try:
                prompt = parse(cell)
            except ValueError as error:
                if length is None:
                    raise column.bad_cell(str(error), row) from None
                continue
            if not length or _fits(prompt, length):
                prompts[row] = prompt
    if "input_len" in columns and columns.keys() & {"prompt_ids", "prompt"}:
        replaced = prompts.count(None)
        remarks.append(
            f"{len(prompts) - replaced:,} prompts were used as they are; {replaced:,} are missing, "
            "masked or unlike their stated length, and became random tokens of that length. "
            "workload.columns.input_len=none or .prompt=none reads one column alone."
        )
    return prompts


def _text_parser(
    column: Column, lengths: list[int | None], remarks: list[str]
) -> Callable[[object], Prompt]:
    texts = [cell for cell in column.cells if isinstance(cell, str)]
    if column.is_stated or not texts:
        return _parse_prompt
    as_text = f"workload.columns.prompt={column.number} reads them as text"
    if all(map(ID_LIST.fullmatch, texts)):
        remarks.append(f"Every prompt is a list of integers, read as token ids; {as_text}.")
        return parse_ids
    if None not in lengths:
        return _parse_prompt
    if 2 * sum(bool(re.fullmatch(r"\d[\d\s,.]*", text)) for text in texts) > len(texts):
        raise column.error(
            f"ambiguous: most prompts are numbers; workload.columns.input_len={column.number} "
            f"reads them as lengths, .prompt_ids={column.number} as token ids, and {as_text}"
        )
    placeholders = sum(map(_is_placeholder, texts))
    if 2 * placeholders > len(texts):
        advice = f"workload.columns.input_len names the column of their lengths, and {as_text}"
        raise column.error(f"most prompts are placeholders; {advice}")
    if placeholders:
        remarks.append(f"{placeholders:,} prompts look like placeholders.")
    return _parse_prompt


def _parse_prompt(cell: object) -> Prompt:
    return parse_ids(cell) if isinstance(cell, list) else _parse_text(cell)


def _parse_text(cell: object) -> str:
    if not isinstance(cell, str):
        raise ValueError("the value is not text")
    if re.search("[\ud800-\udfff]", cell):
        raise ValueError("the text is not valid Unicode; save the file as UTF-8")
    return cell


def _fits(prompt: Prompt, stated: int) -> bool:
    if not prompt:
        return False
    if not isinstance(prompt, str):
        return abs(len(prompt) - stated) <= SPECIAL_TOKENS
    if _is_placeholder(prompt):
        return False
    size = len(prompt.encode())
    min_tokens = size / MAX_BYTES_PER_TOKEN - TEMPLATE_TOKENS
    max_tokens = size / MIN_BYTES_PER_TOKEN + TEMPLATE_TOKENS
    return min_tokens <= stated <= max_tokens or stated == len(prompt)  # some count characters


def _is_placeholder(text: str) -> bool:
    return len(text) <= MAX_PLACEHOLDER_CHARACTERS and bool(PLACEHOLDER.fullmatch(text.strip()))


def first_exchange(cell: object) -> tuple[str, str]:
    """Return the first human turn and its reply. Without such a pair, the request has failed."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if not isinstance(cell, list):
        raise ValueError("the value is not a list of turns")
    for (asker, asked), (answerer, answer) in pairwise([_parse_turn(turn) for turn in cell]):
        if asker in ASKERS and answerer not in (*ASKERS, "system"):
            return _parse_text(asked), _parse_text(answer)
    return "", ""


def _parse_turn(turn: object) -> tuple[str, object]:
    for speaker, text in (("from", "value"), ("role", "content")):
        if isinstance(turn, dict) and speaker in turn and text in turn:
            return normalise(str(turn[speaker])), turn[text]
    raise ValueError("each turn needs `from` and `value`, or `role` and `content`")


def read_hashes(column: Column) -> list[Hashes]:
    """Read each row's hashes. Any too wide to be seeds are renumbered, so that none collide."""
    rows = column.parse(parse_ids)
    if all(min(hashes) >= 0 and max(hashes) < DISTINCT_SEEDS for hashes in rows if hashes):
        return rows
    numbers: dict[int, int] = defaultdict(count().__next__)
    return [tuple(numbers[block] for block in hashes) for hashes in rows]


def tokens_per_hash(column: Column, rows: list[tuple[int, int]], customary: int) -> tuple[int, str]:
    """Return the size and its reason, from each row's prompt tokens and number of hashes.

    `customary` is the format's size, or 0.
    """
    telling = [(tokens, hashes) for tokens, hashes in rows if hashes > 1]  # one fits a larger size
    if not rows or (customary and (not telling or _size_fits(telling, customary))):
        return customary, "the format's"

    fitting = [size for size in SIZES if telling and _size_fits(telling, size)]
    surplus = [hashes - math.ceil(tokens / (customary or 1)) for tokens, hashes in telling]
    if len(fitting) == 1 and (not customary or fitting[0] < customary):
        return fitting[0], "from the rows' lengths"
    # Hashes may cover only a prefix, or one more block for the output.
    if customary and not fitting and max(surplus) <= 1:
        return customary, "the format's, though the rows' lengths do not fit it"
    raise column.error(
        "ambiguous: the prompts' lengths do not settle the size of a block; "
        "set workload.hash_tokens to the tokens that one hash covers"
    )


def _size_fits(rows: list[tuple[int, int]], size: int) -> bool:
    """Return whether a block size fits most rows. A last, partial block may have a hash or not."""
    fitting = sum(tokens // size <= hashes <= math.ceil(tokens / size) for tokens, hashes in rows)
    return fitting >= MIN_SHARE * len(rows)
