"""Decides whether what a prompt column holds is the prompt: exports often mask or cut it."""

import re

from batchline_lab.workloads.settings import NO_COLUMN
from batchline_lab.workloads.traces.columns import MAPPED, Column, override
from batchline_lab.workloads.traces.layout import Layout, TraceRequest
from batchline_lab.workloads.traces.names import LIKELY
from batchline_lab.workloads.traces.reading import Reading
from batchline_lab.workloads.traces.source import TraceError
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
FEWEST_BYTES_PER_TOKEN = 2
MOST_BYTES_PER_TOKEN = 12
TEMPLATE_TOKENS = 8  # that a server may have added to the text
SPECIAL_TOKENS = 2  # that a list of ids may lack


def settle_prompts(
    requests: list[TraceRequest], layout: Layout, reading: Reading
) -> list[TraceRequest]:
    column = layout.columns["prompt"]
    texts = [request.prompt for request in requests if isinstance(request.prompt, str)]
    if column.rank != MAPPED and texts and all(map(ID_LIST.fullmatch, texts)):
        reading.remark(
            f"Every prompt is a list of integers, and was read as token ids; "
            f"{override('prompt', column.name)} reads them as text."
        )
        requests = [_with_ids(request, column, reading) for request in requests]
    if length := layout.columns.get("input_len"):
        return _checked_against(length, requests, reading)
    if column.rank != MAPPED:
        _refuse_stand_ins(texts, column, reading)
    return requests


def _with_ids(request: TraceRequest, column: Column, reading: Reading) -> TraceRequest:
    try:
        return request._replace(prompt=parse_ids(request.prompt))
    except ValueError as error:
        raise TraceError(reading.path, str(error), column=column.name) from None


def _checked_against(
    length: Column, requests: list[TraceRequest], reading: Reading
) -> list[TraceRequest]:
    settled = []
    for request in requests:
        if request.input_len and not _may_be_the_prompt(request):
            settled.append(request._replace(prompt=None))
        elif length.rank >= LIKELY:  # stored points' ids hold a 0 here for such a file
            settled.append(request._replace(input_len=0))
        else:
            settled.append(request)
    replaced = sum(request.prompt is None for request in settled)
    if replaced:
        reading.remark(
            f"{replaced:,} prompts are placeholders or do not fit {length.name!r}, and became "
            f"random tokens of that length; {override('input_len', NO_COLUMN)} keeps them."
        )
    if replaced < len(settled):
        reading.remark(
            f"{len(settled) - replaced:,} prompts have their own length, not {length.name!r}; "
            f"{override('prompt', NO_COLUMN)} uses that instead."
        )
    return settled


def _may_be_the_prompt(request: TraceRequest) -> bool:
    prompt = request.prompt
    stated = request.input_len
    if not prompt:
        return False
    if not isinstance(prompt, str):
        return abs(len(prompt) - stated) <= SPECIAL_TOKENS
    if _is_placeholder(prompt):
        return False
    size = len(prompt.encode())
    fewest = size / MOST_BYTES_PER_TOKEN - TEMPLATE_TOKENS
    most = size / FEWEST_BYTES_PER_TOKEN + TEMPLATE_TOKENS
    return fewest <= stated <= most or stated == len(prompt)  # some count characters


def _is_placeholder(text: str) -> bool:
    return len(text) <= MAX_PLACEHOLDER_CHARACTERS and bool(PLACEHOLDER.fullmatch(text.strip()))


def _refuse_stand_ins(texts: list[str], column: Column, reading: Reading) -> None:
    as_text = f"or {override('prompt', column.name)} to read them as text"
    placeholders = [text for text in texts if _is_placeholder(text)]
    if 2 * len(placeholders) > len(texts):
        cause = (
            f"most prompts are placeholders, such as {placeholders[0]!r}: "
            f"set workload.columns.input_len to the column of their lengths, {as_text}"
        )
        raise TraceError(reading.path, cause, column=column.name)
    if 2 * sum(bool(re.fullmatch(r"\d[\d\s,.]*", text)) for text in texts) > len(texts):
        cause = (
            f"ambiguous: most prompts are numbers; set {override('input_len', column.name)} "
            f"for lengths, {override('prompt_ids', column.name)} for token ids, {as_text}"
        )
        raise TraceError(reading.path, cause, column=column.name)
    if placeholders:
        reading.remark(
            f"{len(placeholders):,} prompts look like placeholders, such as {placeholders[0]!r}, "
            "and were read as text."
        )
