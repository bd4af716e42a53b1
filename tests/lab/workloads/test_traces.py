import gzip
import json

import pytest

from batchline.checks import SettingError
from batchline_lab.sweep.settings import WorkloadSettings
from batchline_lab.workloads import traces
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.traces import read_trace, source

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
ROWS = [
    "2023-11-16 18:15:46.5000000,1200,40",
    "2023-11-16 18:15:47.7500010,30,7",
    "2023-11-16 18:16:46.5000000,5,1",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EXPECTED = [(0.0, 1200, 40), (1.250001, 30, 7), (60.0, 5, 1)]
MOONCAKE = [
    {"timestamp": time * 1000, "input_length": i, "output_length": o, "hash_ids": [0]}
    for time, i, o in EXPECTED
]
JSONL = "".join(json.dumps(record) + "\n" for record in MOONCAKE)


def each_line(change):
    return "".join(change(index, line) + "\n" for index, line in enumerate(CLEAN.splitlines()))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "trace").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_trace(tmp_path / "trace", **options)

    return read


SAVED_FORMS = {
    "clean": CLEAN,
    "no final newline": CLEAN.strip(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without BOM": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": each_line(lambda _, line: '"' + line.replace(",", '","') + '"').replace(
        "1200", "1,200"
    ),
    "header case": CLEAN.replace(HEADER, "Timestamp,context tokens,GENERATED_TOKENS"),
    "column order": each_line(lambda _, line: ",".join(reversed(line.split(",")))),
    "index column": each_line(lambda index, line: f"{index or ''},{line}"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "40.0": CLEAN.replace(",40", ",40.0"),
    "title line": "Traffic, café export\n\n".encode("cp1252") + CLEAN.encode(),
    "bracketed title": "[draft] traffic\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "joined files": "\n".join([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "unsorted": "\n".join([HEADER, *reversed(ROWS)]),
    "zones": CLEAN.replace("18:16:46.5000000", "19:16:46.5+01:00")
    .replace("0000,", "0000Z,")
    .replace("0010,", "0010+00:00,"),
    "US dates": CLEAN.replace("2023-11-16 18", "11/16/2023 6")
    .replace("0000,", "0000 PM,")
    .replace("0010,", "0010 PM,"),
    "German dates": CLEAN.replace("2023-11-16", "16.11.2023"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "Vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n"
    + "".join("{},{},{}\n".format(*row) for row in EXPECTED),
    "decimal commas in seconds": "arrived_at;input_len;output_len\n0;1.200;40\n1,250001;30;7,0\n60;5;1\n",
    "JSONL": JSONL,
    "JSONL with BOM, CRLF and gaps": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "JSONL with a title": "exported on Monday\n" + JSONL.replace(": 40", ": 40.0"),
    "JSONL with numbers as text": JSONL.replace("[0]", '["0"]').replace(": 40", ': "40"'),
    "JSONL gzip": gzip.compress(JSONL.encode()),
    "JSON list": json.dumps(MOONCAKE, indent=2).encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_reads_as_the_clean_file(read, form):
    assert [row[:3] for row in read(SAVED_FORMS[form]).rows] == EXPECTED


def test_burstgpt_keeps_its_failed_requests(read):
    trace = read(
        "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,,GPT-4,9,2,11,API log\n45,a,GPT-4,7,0,7,API log\n"
    )
    assert (trace.format, [row[:3] for row in trace.rows]) == ("BurstGPT", [(0, 9, 2), (40, 7, 0)])


def test_bailian_is_in_seconds_with_a_hash_per_16_tokens(read):
    trace = read("\n".join(json.dumps(record | {"chat_id": 1, "turn": 1}) for record in MOONCAKE))
    assert (trace.format, trace.hash_tokens, trace.rows[-1].time) == ("Qwen-Bailian", 16, 60_000)


def test_hashes_decide_which_tokens_prompts_share(read):
    records = [
        {"timestamp": 0, "input_length": 1100, "output_length": 1, "hash_ids": ids}
        for ids in ([0, 1, 2], [0, 1, 3], [4, 5, 6])
    ]
    a, b, c = (
        item.prompt
        for item in build_workload(
            WorkloadSettings(name="trace"), 0, 50_000, read(json.dumps(records))
        )
    )
    assert (
        a[:1024] == b[:1024]
        and a[1024:1030] != b[1024:1030]
        and a[:4] != c[:4]
        and len(list(a)) == 1100
    )


def test_text_formats(read):
    turns = [
        {"from": "system", "value": "s"},
        {"from": "Human ", "value": "héllo"},
        {"from": "gpt", "value": "abc"},
    ]
    prompts = '{"prompt": "one\\ntwo", "max_tokens": 3}\n{"prompt": "=1+1"}\n'
    for content, expected in (
        (
            json.dumps([{"id": "x", "conversations": turns}, {"conversations": []}]),
            [(6, 3), (0, 0)],
        ),
        (prompts, [(7, 3), (4, 128)]),
    ):
        items = build_workload(
            WorkloadSettings(name="trace"),
            0,
            256,
            read(content),
            lambda: lambda text: list(text.encode()),
        )
        assert [(len(item.prompt), item.output_len) for item in items] == expected


def test_a_json_list_longer_than_the_read_buffer(read):
    records = [{"prompt": "x" * length, "output_len": 1} for length in (10, 200_000, *[999] * 300)]
    assert [len(row.prompt) for row in read(json.dumps(records)).rows] == [
        10,
        200_000,
        *[999] * 300,
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join([HEADER, ROWS[2], ROWS[1], "broken"]),
        "".join(JSONL.splitlines(True)[:0:-1]) + "{broken",
    ],
)
def test_a_slice_is_taken_in_file_order_then_sorted_and_the_rest_is_not_read(read, content):
    assert [row[:3] for row in read(content, num_requests=2).rows] == [
        (0, 30, 7),
        (58.749999, 5, 1),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",30,", ",many,"), "line 3, column 'ContextTokens': 'many' is not a number"),
        ("title\n" + CLEAN.replace(",30,", ",-3,"), "line 4, column 'ContextTokens'"),
        (CLEAN.replace(",40", ",40.5"), "line 2, column 'GeneratedTokens'.*whole number"),
        (CLEAN.replace(",40", ",nan"), "line 2, column 'GeneratedTokens'"),
        (CLEAN.replace(",40", ",1e12"), "line 2, column 'GeneratedTokens'.*10,000,000"),
        (CLEAN.replace(",40", ","), "line 2, column 'GeneratedTokens': the value is missing"),
        (CLEAN.replace(",40", ""), "line 2, column 'GeneratedTokens': the row ends"),
        (CLEAN.replace("1200", "1,200"), "line 2.*past the header"),
        (CLEAN.replace("1200", "1.200"), "line 2, column 'ContextTokens'.*ambiguous"),
        (CLEAN.replace("2023-11-16", "01/02/2024"), "line 2, column 'TIMESTAMP'.*ambiguous"),
        (CLEAN.replace("2023-11-16 18:", ""), "line 2, column 'TIMESTAMP'.*not a date"),
        (CLEAN.replace("0010,", "0010Z,"), "line 3, column 'TIMESTAMP'.*zone"),
        (f"{HEADER}\n45246.76,1,1\n", "line 2, column 'TIMESTAMP'.*workload.time_unit"),
        (f"{HEADER},input_len\n", "line 1, column 'input_len'.*same as 'ContextTokens'"),
        ("a,b\n1,2\n", "line 1: no header.*found 'a,b'"),
        ("", "empty"),
        (HEADER, "no requests"),
        (JSONL.replace(": 30", ": true"), "line 2, column 'input_length'"),
        (JSONL.replace('"timestamp": 60000.0, ', ""), "line 3, column 'timestamp'"),
        (JSONL[:-9], "line 3: broken JSON"),
        (json.dumps(MOONCAKE)[:-1], "cut off"),
        ('{"prompt": "café"}'.encode("cp1252"), "line 1, column 'prompt'.*UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=lambda value: "binary" if isinstance(value, bytes) else None,
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(SettingError, match=f"^workload.path=.*trace.*{message}"):
        read(content)


def test_time_unit_settles_an_ambiguous_number(read):
    assert read(f"{HEADER}\n1000,1,1\n3500,1,1\n", time_unit="ms").rows[1].time == 2.5


def test_size_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.write(CLEAN.encode())
        file.truncate(2**30 + 1)
    with pytest.raises(SettingError, match="1 GiB"):
        read_trace(tmp_path / "huge")
    assert len(read_trace(tmp_path / "huge", 3).rows) == 3
    with pytest.raises(SettingError, match="line 5: a line may hold"):
        read_trace(tmp_path / "huge", 4)
    monkeypatch.setattr(traces, "MAX_REQUESTS", 2)
    with pytest.raises(SettingError, match="line 4: at most 2 requests"):
        read(CLEAN)
    monkeypatch.setattr(source, "MAX_CHARACTERS", 10_000)
    with pytest.raises(SettingError, match="1 GiB"):
        read(gzip.compress(HEADER.encode() + b"\n" * 1000))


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
    assert (trace.format, len(trace.rows), trace.rows[1].time) == (kind, count, second)
    assert kind != "Mooncake" or 3500 < trace.rows[-1].time < 3600  # an hour, given in ms


def test_azure_and_vidurs_copy_are_one_workload(public_data):
    azure, vidur = (
        read_trace(public_data / "traces" / name)
        for name in ("AzureLLMInferenceTrace_conv.csv", "vidur_splitwise_conv.csv")
    )
    assert azure.rows == vidur.rows
