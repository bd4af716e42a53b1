import gzip
import json
import math
import pickle
import re
import tracemalloc

import pytest

from batchline.checks import SettingError
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import WorkloadSettings
from batchline_lab.workloads.traces import read_trace, table

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
ROWS = [
    "2023-11-16 18:15:46.5000000,1200,40",
    "2023-11-16 18:15:47.7500010,30,7",
    "2023-11-16 18:16:46.5000000,5,1",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EXPECTED = [(0.0, 1200, 40), (1.250001, 30, 7), (60.0, 5, 1)]
MOONCAKE = [
    {"timestamp": time * 1000, "input_length": inputs, "output_length": outputs, "hash_ids": [0]}
    for time, inputs, outputs in EXPECTED
]


def as_jsonl(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def as_list(records, **options):
    return json.dumps(records, **options)


def as_indented_list(records, **options):
    return json.dumps(records, indent=2, **options)


def as_indented_objects(records, **options):
    return as_jsonl(records, indent=2, **options)


JSONL = as_jsonl(MOONCAKE)
each_json_form = pytest.mark.parametrize(
    "write", [as_jsonl, as_list, as_indented_list, as_indented_objects]
)


def each_line(change):
    return "".join(change(index, line) + "\n" for index, line in enumerate(CLEAN.splitlines()))


def quote_cells(_, line):
    cells = line.replace(",", '","').replace("1200", "1,200")
    return f'"{cells}"'


def with_times(*times):
    lengths = [row.partition(",")[2] for row in ROWS]
    return "\n".join([HEADER, *map(",".join, zip(times, lengths, strict=True))])


def times_and_lengths(trace):
    return [(request.time, request.input_len, request.output_len) for request in trace.requests]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **options)

    return read


SAVED_FORMS = {
    "clean": CLEAN,
    "no final newline": CLEAN.strip(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "little-endian UTF-16 without BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": each_line(quote_cells),
    "header case": CLEAN.replace(HEADER, "Timestamp,context tokens,GENERATED_TOKENS"),
    "column order": each_line(lambda _, line: ",".join(reversed(line.split(",")))),
    "index column": each_line(lambda index, line: f"{index or ''},{line}"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "40.0": CLEAN.replace(",40", ",40.0"),
    "rows that leave out empty last cells": CLEAN.replace(HEADER, f"{HEADER},note"),
    "Azure's multimodal trace": each_line(
        lambda index, line: line.replace(",", "Z,0," if index else ",NumImages,", 1)
    ).replace(" ", "T"),
    "title line": "Traffic, café export\n\n".encode("cp1252") + CLEAN.encode(),
    "bracketed title": "[draft] traffic\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "joined files": "\n".join([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "unsorted": "\n".join([HEADER, *reversed(ROWS)]),
    "zones": with_times(
        "2023-11-16 18:15:46.5Z",
        "2023-11-16 18:15:47.7500010+00:00",
        "2023-11-16 19:16:46.5+01:00",
    ),
    "US dates": with_times(
        "11/16/2023 11:59:46.5 AM",
        "11/16/2023 11:59:47.7500010 AM",
        "11/16/2023 12:00:46.5 PM",
    ),
    "German dates": CLEAN.replace("2023-11-16", "16.11.2023"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "Vidur": (
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,1200,40\n1.250001,30,7\n60.0,5,1\n"
    ),
    "decimal commas in seconds": (
        "arrived_at;input_len;output_len\n0;1.200;40\n1,250001;30;7,0\n60;5;1\n"
    ),
    "JSONL": JSONL,
    "JSONL with BOM, CRLF and gaps": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "JSONL with a title": "exported on Monday\n" + JSONL.replace(": 40", ": 40.0"),
    "JSONL with a title in another encoding": "café café\r\n".encode("cp1252") + JSONL.encode(),
    "JSONL with numbers as text": JSONL.replace("[0]", '["0"]').replace(": 40", ': "40"'),
    "JSONL gzip": gzip.compress(JSONL.encode()),
    "JSONL files joined": JSONL.replace("\n", "", 1).replace("\n", "\n\ufeff", 1),
    "JSON list": as_indented_list(MOONCAKE).encode("utf-16"),
    "JSON list with a title": "\n[draft] traffic\n\n" + as_indented_list(MOONCAKE),
    "JSON list with a comma too many": as_list(MOONCAKE).removesuffix("]") + ",]",
    "JSON lists joined": as_list(MOONCAKE[:1]) + as_list(MOONCAKE[1:]),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_reads_as_the_clean_file(read, form):
    assert times_and_lengths(read(SAVED_FORMS[form])) == EXPECTED


def test_burstgpt_keeps_its_failed_requests(read):
    trace = read(
        "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,,GPT-4,9,2,11,API log\n"
        "45,a,GPT-4,7,0,7,API log\n"
    )
    assert trace.format == "BurstGPT"
    assert times_and_lengths(trace) == [(0, 9, 2), (40, 7, 0)]


def test_bailian_is_in_seconds_with_a_hash_per_16_tokens(read):
    trace = read(as_jsonl(record | {"chat_id": 1, "turn": 1} for record in MOONCAKE))
    assert trace.format == "Qwen-Bailian"
    assert trace.hash_tokens == 16
    assert trace.requests[-1].time == 60_000


def test_vllms_saved_result_gives_its_requests_and_not_its_totals(read):
    totals = {"date": "20250101-120000", "total_input_tokens": 30, "total_output_tokens": 3}
    detail = {"input_lens": [10, 20], "output_lens": [1, 2], "start_times": [50_000.5, 50_002.0]}
    assert times_and_lengths(read(json.dumps(totals | detail))) == [(0, 10, 1), (1.5, 20, 2)]
    with pytest.raises(SettingError, match="expected prompt and output lengths"):
        read(json.dumps(totals))


def test_aiperf_rows_may_differ_in_their_keys(read):
    records = [
        {"timestamp": 0, "text_input": "Hello", "output_length": 4},
        {"timestamp": 500, "input_length": 10, "output_length": 2},
        {"timestamp": 1500, "input_length": 600, "output_length": 1, "hash_ids": [7, 8]},
    ]
    trace = read(as_jsonl(records))
    assert times_and_lengths(trace) == [(0, 0, 4), (0.5, 10, 2), (1.5, 600, 1)]
    assert [len(item.prompt) for item in items_of(trace)] == [5, 10, 600]
    assert trace.requests[2].hashes == (7, 8)


def test_vidurs_hashes_state_their_size_and_cover_the_output_too(read):
    trace = read(
        "arrived_at,num_prefill_tokens,num_decode_tokens,block_hash_ids,block_size,session_id\n"
        '0,32,32,"[1, 2, 3, 4]",16,7\n1,32,32,"[1, 5, 6, 7]",16,7\n'
    )
    first, second = items_of(trace)
    assert first.prompt[:16] == second.prompt[:16]
    assert first.prompt[16:] != second.prompt[16:]
    assert second.think_s is None


def items_of(trace):
    return build_workload(
        WorkloadSettings(name="trace"),
        seed=0,
        vocab=50_000,
        trace=trace,
        encode=lambda text: list(text.encode()),
    )


def test_hashes_decide_which_tokens_prompts_share(read):
    records = [
        {"timestamp": 0, "input_length": 1100, "output_length": 1, "hash_ids": ids}
        for ids in ([0, 1, 2], [0, 1, 3], [4, 5, 6])
    ]
    first, related, unrelated = items_of(read(as_list(records)))
    assert len(list(first.prompt)) == 1100
    assert first.prompt[:1024] == related.prompt[:1024]
    assert first.prompt[1024:1030] != related.prompt[1024:1030]
    assert first.prompt[:4] != unrelated.prompt[:4]


def test_sharegpt_gives_the_first_exchange(read):
    turns = [
        {"from": "system", "value": "s"},
        {"from": "Human ", "value": "héllo"},
        {"from": "gpt", "value": "abc"},
    ]
    items = items_of(read(as_list([{"id": "x", "conversations": turns}, {"conversations": []}])))
    assert [bytes(item.prompt).decode() for item in items] == ["héllo", ""]
    assert [item.output_len for item in items] == [3, 0]


def test_conversations_with_roles_in_a_csv(read):
    turns = json.dumps([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "abc"}])
    (item,) = items_of(read('conversations\n"' + turns.replace('"', '""') + '"\n'))
    assert (bytes(item.prompt), item.output_len) == (b"hi", 3)


@pytest.mark.parametrize("offset", [2**63, 2**64, -(2**63), -(2**64), 2**127])
def test_wide_hashes_share_tokens_only_when_equal(read, offset):
    records = [MOONCAKE[1] | {"hash_ids": [block]} for block in (12345, 12345 + offset, 0, 12345)]
    first, wide, small, same = (item.prompt[:] for item in items_of(read(as_jsonl(records))))
    assert first == same
    assert len({first[0], wide[0], small[0]}) == 3


def test_a_prompt_without_an_output_length_gets_the_setting(read):
    items = items_of(read(as_jsonl([{"prompt": "one\ntwo", "max_tokens": 3}, {"prompt": "=1+1"}])))
    assert [bytes(item.prompt).decode() for item in items] == ["one\ntwo", "=1+1"]
    assert [item.output_len for item in items] == [3, 128]


@each_json_form
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_prompts_read_exactly(read, write, ensure_ascii):
    prompts = ["é 日本 😀", '} ] {"a": NaN, "b": Infinity}', ": NaN", "\\", "x}" * 100_000]
    records = [{"prompt": prompt, "score": math.nan} for prompt in prompts]
    trace = read(write(records, ensure_ascii=ensure_ascii))
    assert [request.prompt for request in trace.requests] == prompts


@each_json_form
def test_json_numbers_read_exactly(read, write):
    hashes = (2**63 - 1, 2**53 + 1)
    trace = read(write([record | {"hash_ids": hashes} for record in MOONCAKE]))
    assert times_and_lengths(trace) == EXPECTED
    assert trace.requests[0].hashes == hashes


@each_json_form
@pytest.mark.parametrize("odd", [math.nan, ["", -math.inf], "\ud83d", "\udc00", "café"], ids=ascii)
def test_whatever_python_writes_in_another_json_column_is_ignored(read, write, odd):
    text = write([{"odd": odd} | record for record in MOONCAKE])
    content = text.replace("\\u00e9", "é").encode("cp1252")
    assert times_and_lengths(read(content)) == EXPECTED


@pytest.mark.parametrize("part_size", range(1, 9))
def test_a_long_line_may_be_cut_anywhere(read, monkeypatch, part_size):
    monkeypatch.setattr("batchline_lab.workloads.traces.rows.PART_CHARACTERS", part_size)
    prompts = ['"} NaN \\', "\\", "}"]
    trace = read(as_list([{"prompt": prompt, "score": math.nan} for prompt in prompts]))
    assert [request.prompt for request in trace.requests] == prompts


def test_a_record_may_go_on_after_a_line_that_ends_in_a_brace(read):
    trace = read('{"prompt": "a", "meta": {"id": 1}\n}\n{"prompt": "b", "meta": {}}\n')
    assert [request.prompt for request in trace.requests] == ["a", "b"]


def test_a_json_list_on_one_line_is_streamed(tmp_path):
    path = tmp_path / "trace"
    path.write_text(as_list([MOONCAKE[0] | {"ignored": "x" * 20_000}] * 500))
    tracemalloc.start()
    try:
        assert len(read_trace(path).requests) == 500
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize(
    "content",
    [
        "\n".join([HEADER, ROWS[2], ROWS[1], "broken"]),
        as_jsonl([MOONCAKE[2], MOONCAKE[1]]) + "{broken",
        as_list([MOONCAKE[2], MOONCAKE[1], "broken"]),
    ],
)
def test_a_slice_is_taken_in_file_order_then_sorted_and_the_rest_is_not_read(read, content):
    assert times_and_lengths(read(content, num_requests=2)) == [(0, 30, 7), (58.749999, 5, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",30,", ",many,"), "line 3, column 2: the value is not a number"),
        ("title\n" + CLEAN.replace(",30,", ",-3,"), "line 4, column 2"),
        (CLEAN.replace(",40", ",40.5"), "line 2, column 3.*whole number"),
        (CLEAN.replace(",40", ",nan"), "line 2, column 3"),
        (CLEAN.replace(",40", ",1e12"), "line 2, column 3.*10,000,000"),
        (CLEAN.replace(",40", ","), "line 2, column 3: the value is missing"),
        (CLEAN.replace(",40", ""), "line 2, column 3: the value is missing"),
        (CLEAN.replace("1200", "1,200"), "line 2.*past the header"),
        (CLEAN.replace("1200", "1.200"), "line 2, column 2.*ambiguous"),
        (CLEAN.replace("2023-11-16", "01/02/2024"), "line 2, column 1.*ambiguous"),
        (CLEAN.replace("2023-11-16 18:", ""), "line 2, column 1.*not a date"),
        (CLEAN.replace("0010,", "0010Z,"), "line 3, column 1.*zone"),
        (f"{HEADER}\n45246.76,1,1\n", "line 2, column 1.*workload.time_unit"),
        (f"{HEADER},input_len\n{ROWS[0]},9", "column 4.*same as column 2.*input_len=2"),
        ("\n".join([ROWS[0], HEADER, ROWS[1]]), "line 1: a row stands above the header"),
        (JSONL[9:], "line 1: broken JSON"),
        (CLEAN.replace("\n", '\n"', 1), "line 2: broken CSV"),
        ("a,b\n1,2\n", "no header"),
        ("", "empty"),
        (HEADER, "no requests"),
        (JSONL.replace(": 30", ": true"), "line 2, column 2"),
        (JSONL.replace('"timestamp": 60000.0, ', ""), "line 3, column 1"),
        (JSONL[:-9], "line 3: broken JSON"),
        (JSONL.replace(": 30", ": 3 0"), "line 2: broken JSON"),
        (JSONL + "total\n", "line 4: broken JSON"),
        (as_list(MOONCAKE)[:-1], "cut off"),
        (as_list([*MOONCAKE, 7]), "line 1: .*expected a JSON object"),
        (as_indented_list(MOONCAKE).replace(": 30", ": 3 0"), "line 10: broken JSON"),
        (as_indented_list(MOONCAKE).replace(": 30", ": NaN"), "line 10, column 2"),
        (as_list([{"prompt": "\ud83d"}]), "line 1, column 1.*not valid Unicode"),
        ('{"prompt": "café"}'.encode("cp1252"), "line 1, column 1.*UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=lambda value: "binary" if isinstance(value, bytes) else None,
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_place(read, tmp_path, content, message):
    with pytest.raises(SettingError) as refusal:
        read(content)
    opening, _, cause = str(refusal.value).partition(str(tmp_path / "trace"))
    assert opening == "workload.path="
    assert re.search(message, cause)


@pytest.mark.parametrize(
    "content",
    [
        "secret,a\n1,2\n",
        CLEAN.replace(",30,", ",secret,"),
        CLEAN.replace(",40", ",40,secret"),
        CLEAN.replace("2023-11-16 18:16", "secret 18:16"),
        "secret,input_len,output_len\n2024-05-18 02:40:00,1,1\n",
        "id,prompt\n1,a\n2,b,secret\n",
        '{"secret": 1}\n',
        '{"prompt": "a"}\nsecret\n',
        '{"prompt": "secret\n',
        '{"prompt_ids": "secret"}\n',
        '{"conversations": ["secret"]}\n',
    ],
)
def test_a_refusal_quotes_the_file_in_its_notes_alone(read, content):
    with pytest.raises(SettingError) as refusal:
        read(content)
    error = refusal.value
    assert "secret" not in repr(error.args)
    assert (error.__cause__, error.__context__) == (None, None)
    assert "secret" in " ".join(error.__notes__)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_account_quotes_nothing(read):
    content = (
        "secret title\nsecret.prompt_tokens,prompt,max_tokens,secret_ms,count\n"
        "9,[secret],1,secret,7\n9,secret,1\nTotal secret,,2\n"
    )
    account = read(content).account
    assert len(account) == 6
    assert "secret" not in " ".join(account)


def test_time_unit_settles_an_ambiguous_number(read):
    trace = read(f"{HEADER}\n1000,1,1\n3500,1,1\n", time_unit="ms")
    assert trace.requests[1].time == 2.5


def test_a_huge_file_is_refused_unless_a_slice_is_taken(tmp_path):
    path = tmp_path / "huge"
    with path.open("wb") as file:
        file.write(CLEAN.encode())
        file.truncate(2**30 + 1)
    with pytest.raises(SettingError, match="1 GiB"):
        read_trace(path)
    assert len(read_trace(path, num_requests=3).requests) == 3
    with pytest.raises(SettingError, match="line 5: a line may hold"):
        read_trace(path, num_requests=4)


def test_the_limit_on_requests(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_REQUESTS", 2)
    with pytest.raises(SettingError, match="line 4: at most 2 requests"):
        read(CLEAN)


@pytest.mark.parametrize("opening", [HEADER, JSONL, "[{"], ids=["CSV", "JSONL", "list"])
def test_a_flood_of_empty_lines_meets_the_limit_on_text(read, monkeypatch, opening):
    monkeypatch.setattr("batchline_lab.workloads.traces.rows.MAX_CHARACTERS", 10_000)
    with pytest.raises(SettingError, match="1 GiB"):
        read(gzip.compress(opening.encode() + b"\n" * 1000))


def test_the_limit_on_one_item_of_a_list(read, monkeypatch):
    monkeypatch.setattr("batchline_lab.workloads.traces.rows.MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(SettingError, match=r"line 5: .*over 100 characters"):
        read(as_indented_list([{"prompt": "short"}, {"prompt": "long" * 25}]))


@pytest.mark.parametrize(
    ("name", "kind", "count", "second"),
    [
        ("AzureLLMInferenceTrace_conv.csv", "Azure", 19366, 4.314579),
        ("azure_2024_conv_10rows.csv", "Azure", 10, 0.04052),
        ("vidur_splitwise_conv.csv", "Vidur", 19366, 4.314579),
        ("mooncake_conversation_trace.jsonl", "Mooncake", 12031, 0),
        ("sarathi_sharegpt_8k_lengths.csv", "lengths", 30731, None),
    ],
)
def test_public_traces(public_data, name, kind, count, second):
    trace = read_trace(public_data / "traces" / name)
    assert trace.format == kind
    assert len(trace.requests) == count
    assert trace.requests[1].time == second


def test_mooncake_is_an_hour_given_in_milliseconds(public_data):
    trace = read_trace(public_data / "traces/mooncake_conversation_trace.jsonl")
    assert 3500 < trace.requests[-1].time < 3600


def test_azure_and_vidurs_copy_are_one_workload(public_data):
    azure = read_trace(public_data / "traces/AzureLLMInferenceTrace_conv.csv")
    vidur = read_trace(public_data / "traces/vidur_splitwise_conv.csv")
    assert azure.requests == vidur.requests
