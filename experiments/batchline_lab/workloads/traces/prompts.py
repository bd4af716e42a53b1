"""Reads prompts and conversations. Exports often mask or cut a prompt, and keep its length."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from batchline_lab.workloads.traces.names import normalise
from batchline_lab.workloads.traces.numbers import parse_ids
from batchline_lab.workloads.traces.table import ABSENT, Column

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
    fewest = size / MAX_BYTES_PER_TOKEN - TEMPLATE_TOKENS
    most = size / MIN_BYTES_PER_TOKEN + TEMPLATE_TOKENS
    return fewest <= stated <= most or stated == len(prompt)  # some count characters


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
