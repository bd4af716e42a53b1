"""A column that looks like a time or a length is used, reported or refused."""

import json

import pytest

from batchline.checks import SettingError
from batchline_lab.sweep.fingerprints import trace_fingerprint
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import ColumnNames, WorkloadSettings
from batchline_lab.workloads.traces import Trace, TraceRequest, read_trace

DATES = ("2024-05-18 02:40:00", "2024-05-18 02:40:01.5")
ROWS = "id,input_len,output_len\na,100,10\nb,200,20\n"
LENGTHS = [(100, 10), (200, 20)]


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None, **options):
        if not isinstance(content, str):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / "trace"
        path.write_text(content, encoding="utf-8")
        return read_trace(path, columns=ColumnNames(**columns or {}), **options)

    return read


def timed(name, values):
    return f"{name},input_len,output_len\n" + "".join(f"{value},5,2\n" for value in values)


def times(trace):
    return [request.time for request in trace.requests]


def lengths(trace):
    return [(request.input_len, request.output_len) for request in trace.requests]


def prompts(trace):
    settings = WorkloadSettings(name="trace")
    items = build_workload(settings, 0, 50_000, trace, encode=lambda text: list(text.encode()))
    return [list(item.prompt) for item in items]


def said(trace):
    return " ".join(trace.account)


@pytest.mark.parametrize(
    ("name", "values", "unit"),
    [
        ("Timestamp (UTC)", DATES, "dates"),
        ("created_at", DATES, "dates"),
        ("RequestStartTime", DATES, "dates"),
        ("@timestamp", DATES, "dates"),
        ("arrival_ms", (500, 2000), "ms"),
        ("ARRIVALMS", (500, 2000), "ms"),
        ("Arrival time [µs]", (0, 1_500_000), "us"),
        ("arrival_time_ns", (1_200_000_000, 2_700_000_000), "ns"),
        ("arrival_min", (0, 0.025), "min"),
        ("Time (s)", (0, 1.5), "s"),
        ("arrival_time", (0, 1.5), "s, assumed"),
        ("created", (1716000000, 1716000001.5), "s since 1970"),
        ("arrival_time", (1716000000000, 1716000001500), "ms since 1970"),
        ("timestamp", (1716000000000000, 1716000001500000), "us since 1970"),
        ("ts", (1716000000000000000, 1716000001500000000), "ns since 1970"),
    ],
)
def test_times_are_read_in_their_unit(read, name, values, unit):
    trace = read(timed(name, values))
    assert times(trace) == [0, 1.5]
    assert f"time from {name!r} ({unit}" in said(trace)


@pytest.mark.parametrize(
    ("name", "values", "advice"),
    [
        ("created_at", (0, 1500), "workload.time_unit"),
        ("arrival_s", (1716000000000, 1716000001500), "workload.time_unit"),
        ("arrival_time", (20240518024000, 20240518024001), "workload.time_unit"),
        ("arrival_time", (0, 1_500_000), "workload.time_unit"),
        ("arrival_time", (1716000000, 1716000001500), "another unit"),
        ("arrival_time", (1716000000, 0), "missing time"),
        ("timestamp", ("1970-01-01 00:00:00", DATES[0]), "missing time"),
        ("arrival_time", (5, DATES[0]), "earlier times are numbers"),
        ("timestamp", ("1.716E+12", "1.716E+12"), "spreadsheet"),
        ("time_ms", (850, 1200, 430), "latencies.*workload.columns.time=time_ms"),
        ("request_time_s", (0.8, 1.2), "latencies"),
        ("finished_at", DATES, "workload.columns.time=finished_at.*workload.columns.time=none"),
        ("Zeit", DATES, "workload.columns.time=Zeit"),
        ("x", (1716000000, 1716000001), "workload.columns.time=x"),
        ("inter_arrival_ms", (5, 7), "gaps between arrivals"),
        ("created_at,received_at", ("1,1",), "same as.*workload.columns.time=created_at"),
    ],
)
def test_doubtful_times_are_refused_with_the_remedy(read, name, values, advice):
    with pytest.raises(SettingError, match=advice):
        read(timed(name, values))
    assert set(times(read(timed(name, values), {"time": "none"}))) == {None}


@pytest.mark.parametrize(
    "name",
    ["latency_ms", "Elapsed time", "response_time", "time_to_first_token", "total_tokens", "TTFT"],
)
def test_a_duration_or_another_length_is_reported_and_not_used(read, name):
    trace = read(timed(name, (850, 430)))
    assert times(trace) == [None, None]
    assert f"a prompt: {name!r}." in said(trace)


def test_the_arrival_is_preferred_to_the_start_and_the_length_to_its_cap(read):
    trace = read(
        "start_s,end_s,arrival_ms,max_tokens,response_len,PromptTokenCount\n"
        "1,2,0,99,10,100\n4,5,1500,99,20,200\n"
    )
    assert times(trace) == [0, 1.5]
    assert lengths(trace) == LENGTHS
    assert "'start_s', 'end_s', 'max_tokens'" in said(trace)


@pytest.mark.parametrize(
    "name", ["response_len", "max_completion_tokens", "tokens_out", "OSL", "Output length (tokens)"]
)
def test_output_lengths_under_other_names(read, name):
    assert lengths(read(f"prompt,{name}\nhello,7\n")) == [(0, 7)]


def test_a_doubtful_output_length_is_refused(read):
    content = "prompt,answer_size\nhello,7\n"
    with pytest.raises(SettingError, match=r"workload\.columns\.output_len=answer_size"):
        read(content)
    assert lengths(read(content, {"output_len": "answer_size"})) == [(0, 7)]
    assert "1 requests state no output length" in said(read(content, {"output_len": "none"}))


def test_lengths_nested_in_a_record_are_read(read):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    trace = read([{"created": 1716000000, "user": {"created_at": DATES[0]}, "usage": usage}])
    assert lengths(trace) == [(100, 10)]
    assert "'user.created_at', 'usage.total_tokens'" in said(trace)


def test_columns_are_mapped_by_name(read):
    content = "Export\nWann (ms);Rein;Raus;timestamp\n0;100;10;x\n1500;200;20;y\n"
    columns = {"time": "wann_ms", "input_len": "Rein", "output_len": "Raus"}
    trace = read(content, columns)
    assert times(trace) == [0, 1.5]
    assert lengths(trace) == LENGTHS
    for key in columns:
        with pytest.raises(SettingError, match=f"workload.columns.{key}=typo"):
            read(content, columns | {key: "typo"})
    with pytest.raises(SettingError, match="output_len=typo names no column"):
        read([{"prompt": "hello"}], {"output_len": "typo"})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompt_ids", "[101, 2023, 7]"),
        ("prompt_ids", "101 2023 7"),
        ("prompt_token_ids", "[ 101 2023\n    7]"),
        ("input_ids", "tensor([101, 2023, 7])"),
        ("token_ids", "{101,2023,7}"),
        ("prompt", "[101, 2023, 7]"),
    ],
)
def test_token_ids_written_as_text(read, name, text):
    assert prompts(read(f'{name},max_tokens\n"{text}",2\n')) == [[101, 2023, 7]]
    assert prompts(read([{name: text}])) == [[101, 2023, 7]]


@pytest.mark.parametrize("text", ["[101 2023 ... 7]", "[101, 2023", "hello"])
def test_a_cut_list_of_ids_is_refused(read, text):
    with pytest.raises(SettingError, match="not a list of integers"):
        read([{"prompt_ids": text}])


def test_a_list_among_texts_is_text(read):
    assert prompts(read([{"prompt": "[1]"}, {"prompt": "a"}])) == [list(b"[1]"), list(b"a")]


@pytest.mark.parametrize(
    ("prompt", "length"),
    [
        ("[redacted]", 500),
        ("<REDACTED>", 6),
        ("***", 5),
        ("", 500),
        (None, 500),
        ("ab12" * 16, 20),
        ("The first words of a long prompt...", 500),
        ([1, 2, 3], 500),
    ],
)
def test_a_stand_in_for_a_prompt_gives_way_to_the_stated_length(read, prompt, length):
    trace = read([{"prompt": prompt, "input_len": length}] * 2)
    first, second = prompts(trace)
    assert len(first) == len(second) == length
    assert first != second
    assert "2 prompts are placeholders" in said(trace)


@pytest.mark.parametrize(("name", "stored"), [("input_len", 4), ("prompt_length", 0)])
def test_a_text_that_fits_its_length_keeps_its_fingerprint(read, name, stored):
    trace = read(f"prompt,{name}\nName a colour.,4\n")
    released = Trace("prompts", [TraceRequest(None, stored, None, prompt="Name a colour.")], 0)
    assert trace_fingerprint(trace) == trace_fingerprint(released)
    assert f"own length, not {name!r}" in said(trace)


@pytest.mark.parametrize("prompt", ["[redacted]", "500"])
def test_stand_ins_without_a_length_are_refused(read, prompt):
    content = f"prompt,max_tokens\n{prompt},2\n"
    with pytest.raises(SettingError, match=r"workload\.columns\.input_len"):
        read(content)
    assert prompts(read(content, {"prompt": "prompt"})) == [list(prompt.encode())]


@pytest.mark.parametrize(
    ("content", "skipped"),
    [
        (ROWS + "Total,300,30\n", "1 x summary row (line 4)"),
        (ROWS + "TOTAL (2 requests),300,30\nAverage,150,15\nMax,200,20\n", "3 x summary row"),
        (ROWS.replace("b,", "Subtotal,100,10\nb,"), "1 x summary row (line 3)"),
        (ROWS + "Grand total:,300\n", "1 x summary row"),
        (ROWS + ",300,30\n", "1 x row that is the sum"),
        ("input_len,output_len,note\n100,10,\n200,20,\n300,30,total\n", "1 x summary row"),
        (ROWS.replace("b,", "\ufeffID,Input_Len,Output_Len\nb,"), "1 x repeated header (line 3)"),
        (ROWS.replace("b,200,20", "output_len,input_len\n20,200"), "1 x repeated header"),
        (ROWS + "# exported, with care\n(2 rows)\n", "2 x comment"),
        ("Load test, March\n" + ROWS, "1 x line above the header"),
        ("Load test, text\nBy,Ops\n" + ROWS, "2 x line above the header"),
        ("Prompt\n\n" + ROWS, "1 x line above the header"),
        ("input_len,128,output_len,64\n" + ROWS, "1 x line above the header"),
        ("# time, input_len, output_len\n" + "# licence\n" * 40 + ROWS, "41 x line above"),
    ],
)
def test_lines_that_are_no_requests_are_skipped_and_said(read, content, skipped):
    trace = read(content)
    assert lengths(trace) == LENGTHS
    assert skipped in said(trace)


@pytest.mark.parametrize("title", ["Load test, March", "Text, March", "Prompt, March, all"])
def test_a_title_above_prompts(read, title):
    trace = read(f"{title}\nprompt,max_tokens\nhello,2\nTotal,2\n")
    assert prompts(trace) == [list(b"hello")]
    assert prompts(read(f"{title}\nid,prompt\n1,hello\n")) == [list(b"hello")]
    assert prompts(read(f"{title}\nprompt\nhello\n")) == [list(b"hello")]


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (ROWS + "c,300,30\n", 3),
        ("plan,input_len,output_len\nmax,1,1\npro,2,2\nmax,4,4\n", 3),
        ("plan,input_len,output_len\nmax,1,1\nmax,4,4\n", 2),
        ("id,input_len,output_len\n#1,1,1\n#2,4,4\n", 2),
        ("prompt,max_tokens\n# Title,1\nTotal,2\nSum these numbers,3\n", 3),
        ("prompt,kind\nhello,text\nTotal,text\n", 2),
        ('prompt\n"Parse this:\ninput_len,output_len\n1,2"\n', 1),
        ("prompt\nhello\nFormat|text\nprompt\nbye\n", 3),
        ("# input_len,output_len\n1,1\n", 1),
    ],
)
def test_requests_that_resemble_such_lines_are_kept(read, content, count):
    assert len(read(content).requests) == count


def hashed(tokens, count):
    return [
        {
            "input_length": tokens,
            "output_length": 1,
            "hash_ids": [0, 1, *range(own, own + count - 2)],
        }
        for own in (100, 200)
    ]


@pytest.mark.parametrize(
    ("tokens", "count", "size"), [(1024, 16, 64), (1000, 62, 16), (1100, 3, 512)]
)
def test_the_size_of_a_hashed_block_follows_from_the_lengths(read, tokens, count, size):
    first, second = prompts(read(hashed(tokens, count)))
    assert first[: 2 * size] == second[: 2 * size]
    assert first[2 * size] != second[2 * size]


@pytest.mark.parametrize(("tokens", "count", "size"), [(1000, 10, 100), (4096, 4, 1024)])
def test_a_doubtful_size_of_a_hashed_block_is_refused(read, tokens, count, size):
    with pytest.raises(SettingError, match=r"workload\.hash_tokens"):
        read(hashed(tokens, count))
    assert read(hashed(tokens, count), hash_tokens=size).hash_tokens == size


def test_a_point_among_semicolons_may_mark_thousands_of_milliseconds(read):
    with pytest.raises(SettingError, match="thousands separator"):
        read("arrival_ms;input_len;output_len\n0;1;1\n1.500;1;1\n")
