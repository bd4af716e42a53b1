"""A row with a valid time and lengths is a request, and what has two readings is refused."""

import json

import pytest

from batchline.checks import SettingError
from batchline_lab.workloads.build import build_workload
from batchline_lab.workloads.settings import ColumnNames, WorkloadSettings
from batchline_lab.workloads.traces import read_trace
from support.sweeps import QUIET, sweep, table

DATES = ("2024-05-18 02:40:00", "2024-05-18 02:40:01.5")
ROWS = "id,input_len,output_len\na,100,10\nb,200,20\n"
TIMED = "tenant,arrival_s,input_len,output_len\na,0,100,10\nb,1.5,200,20\n"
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
        ("created", (1716000000, 1716000001.5), "s, by its size"),
        ("arrival_time", (1716000000000, 1716000001500), "ms, by its size"),
        ("timestamp", (1716000000000000, 1716000001500000), "us, by its size"),
        ("ts", (1716000000000000000, 1716000001500000000), "ns, by its size"),
    ],
)
def test_times_are_read_in_their_unit(read, name, values, unit):
    trace = read(timed(name, values))
    assert times(trace) == [0, 1.5]
    assert f"1 is time ({unit}" in said(trace)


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
        ("arrival_time", (5, DATES[0]), "line 3.*not a number"),
        ("timestamp", ("1.716E+12", "1.716E+12"), "spreadsheet"),
        ("time_ms", (850, 1200, 430), "latencies.*workload.columns.time=1"),
        ("request_time_s", (0.8, 1.2), "latencies"),
        ("finished_at", DATES, "workload.columns.time=1.*workload.columns.time=none"),
        ("Zeit", DATES, "workload.columns.time=1"),
        ("x", (1716000000, 1716000001), "workload.columns.time=1"),
        ("inter_arrival_ms", (5, 7), "gaps between arrivals"),
        ("created_at,received_at", ("1,2",), "same as.*workload.columns.time=1"),
        ("time,finished", (f"0,{DATES[0]}",), "workload.columns.time=1 or workload.columns.time=2"),
        ("timestamp,date", (f"0.8,{DATES[0]}",), "workload.columns.time=2"),
        ("arrival_time", (20042.76, 20042.77), "count days"),
        ("created_at,time", (",".join(DATES),), "same as column 1"),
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
    assert "Not used: 1." in said(trace)


def test_the_arrival_is_preferred_to_the_start_and_the_length_to_its_cap(read):
    trace = read(
        "start_s,end_s,arrival_ms,max_tokens,response_len,PromptTokenCount\n"
        "1,2,0,99,10,100\n4,5,1500,99,20,200\n"
    )
    assert times(trace) == [0, 1.5]
    assert lengths(trace) == LENGTHS
    assert "Not used: 1, 2, 4." in said(trace)


@pytest.mark.parametrize(
    "name", ["response_len", "max_completion_tokens", "tokens_out", "OSL", "Output length (tokens)"]
)
def test_output_lengths_under_other_names(read, name):
    assert lengths(read(f"prompt,{name}\nhello,7\n")) == [(0, 7)]


def test_a_doubtful_output_length_is_refused(read):
    content = "prompt,answer_size\nhello,7\n"
    with pytest.raises(SettingError, match=r"workload\.columns\.output_len=2"):
        read(content)
    assert lengths(read(content, {"output_len": "answer_size"})) == [(0, 7)]
    assert "1 requests state no output length" in said(read(content, {"output_len": "none"}))


def test_lengths_nested_in_a_record_are_read(read):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    trace = read([{"created": 1716000000, "user": {"created_at": DATES[0]}, "usage": usage}])
    assert lengths(trace) == [(100, 10)]
    assert "Not used: 2, 5." in said(trace)


def test_columns_are_mapped_by_name(read):
    content = "Export\nWann (ms);Rein;Raus;timestamp\n0;100;10;x\n1500;200;20;y\n"
    columns = {"time": "wann_ms", "input_len": "Rein", "output_len": "Raus"}
    trace = read(content, columns)
    assert times(trace) == [0, 1.5]
    assert lengths(trace) == LENGTHS
    assert read(content, {"time": 1, "input_len": 2, "output_len": 3}).requests == trace.requests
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
        (7.5, 500),
        ("\ud83d", 2),
    ],
)
def test_a_stand_in_for_a_prompt_gives_way_to_the_stated_length(read, prompt, length):
    trace = read([{"prompt": prompt, "input_len": length}] * 2)
    first, second = prompts(trace)
    assert len(first) == len(second) == length
    assert first != second
    assert "2 are missing, masked" in said(trace)


def test_a_text_that_fits_its_length_is_the_prompt(read):
    assert prompts(read("prompt,input_len\nName a colour.,4\n")) == [list(b"Name a colour.")]


@pytest.mark.parametrize("prompt", ["[redacted]", "500"])
def test_stand_ins_without_a_length_are_refused(read, prompt):
    content = f"prompt,max_tokens\n{prompt},2\n"
    with pytest.raises(SettingError, match=r"workload\.columns\.input_len"):
        read(content)
    assert prompts(read(content, {"prompt": "prompt"})) == [list(prompt.encode())]


@pytest.mark.parametrize(
    ("content", "skipped"),
    [
        (ROWS + "Total,300,30\n", "Line 4 is a total"),
        (ROWS + "TOTAL (2 requests),300,30\n,,\n", "Line 4 is a total"),
        (ROWS + "Grand total:,300\n", "Line 4 is a total"),
        ("input_len,output_len,note\n100,10,\n200,20,\n300,30,total\n", "Line 4 is a total"),
        (TIMED + "Total,,300,30\n", "Line 4 is a total"),
        (TIMED + "Total,1.5,300,30\n", "Line 4 is a total"),
        (TIMED + ",Total,999,99\n", "Line 4 is a total"),
        (
            ROWS.replace("b,", "\ufeffID,Input_Len,Output_Len\nb,"),
            "repeats the header",
        ),
        (ROWS.replace("b,200,20", "output_len,input_len\n20,200"), "repeats the header"),
        ("Load test, March\n" + ROWS, "header, which is line 2"),
        ("Load test, text\nBy,Ops\n" + ROWS, "header, which is line 3"),
        ("Prompt\n\n" + ROWS, "header, which is line 3"),
        ("input_len,128,output_len,64\n" + ROWS, "header, which is line 2"),
        ("# time, input_len, output_len\n" + "# licence\n" * 40 + ROWS, "which is line 42"),
    ],
)
def test_lines_that_are_no_requests_are_skipped_and_said(read, content, skipped):
    trace = read(content)
    assert lengths(trace) == LENGTHS
    assert skipped in said(trace)


@pytest.mark.parametrize("title", ["Load test, March", "Text, March", "Prompt, March, all"])
def test_a_title_above_prompts(read, title):
    trace = read(f"{title}\nprompt,max_tokens\nhello,2\n")
    assert prompts(trace) == [list(b"hello")]
    assert prompts(read(f"{title}\nid,prompt\n1,hello\n")) == [list(b"hello")]
    assert prompts(read(f"{title}\nprompt\nhello\n")) == [list(b"hello")]


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (ROWS + "c,300,30\n", 3),
        (ROWS + "Total,50,5\n", 3),
        (ROWS + "Average,150,15\n", 3),
        (TIMED + "Total,2,300,30\n", 3),
        (TIMED.replace("a,0", "Total,0").replace("b,", "Subtotal,"), 2),
        (TIMED.replace("a,0", "#N/A,0").replace("b,", "# b,"), 2),
        ([{"input_len": 5, "output_len": 1, "task": task} for task in ("chat", "summary")], 2),
        ([{"prompt": "a", "max_tokens": 1}] * 2 + [{"prompt": "Total"}], 3),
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


@pytest.mark.parametrize(
    "row",
    ["#N/A,5,2", "#DIV/0!,5,2", "# 2,5,2", "// note", ",5,2", "Average,5,2", "-,-,-", "(2 rows)"],
)
@pytest.mark.parametrize("after", ["", "3,5,2\n"])
def test_a_row_that_is_no_request_stops_the_run(read, row, after):
    with pytest.raises(SettingError, match="line 4"):
        read(f"{timed('arrival_s', (0, 1))}{row}\n{after}")


@pytest.mark.parametrize(
    "rows", ["Total,,50,5\n", "Total,,300,30\nc,2,5,2\n", ",Total,3,3\nc,2,5,2"]
)
def test_a_total_must_be_last_and_a_tenants_row_is_none(read, rows):
    with pytest.raises(SettingError, match="line 4"):
        read(TIMED + rows)


def test_a_total_is_known_past_skipped_rows_and_past_the_limit_on_lengths(read):
    content = "id,input_len,output_len\n" + "a,9000000,1\n" * 3 + "Total,27000000,3\n"
    assert lengths(read(content, skip=1)) == [(9_000_000, 1)] * 2


def test_a_request_that_may_be_a_total_is_said(read):
    assert "Line 4 was read as a request" in said(read(ROWS + ",300,30\n"))


@pytest.mark.parametrize(
    ("first", "second", "order"),
    [
        ("24/01/13", "24/01/14", "ymd"),
        ("24-01-13", "24-01-14", "ymd"),
        ("24.01.13", "24.01.14", "ymd"),
        ("13/01/24", "14/01/24", "dmy"),
        ("01/02/2024", "02/02/2024", "dmy"),
        ("01.02.2024", "01.03.2024", "mdy"),
        ("2024-01-22", "23/01/24", "dmy"),
    ],
)
def test_dates_that_fit_two_orders_need_the_setting(read, first, second, order):
    content = timed("timestamp", (f"{first} 23:59:58", f"{second} 00:00:01"))
    with pytest.raises(SettingError, match=r"workload\.date_order"):
        read(content)
    assert times(read(content, date_order=order)) == [0, 3]


@pytest.mark.parametrize(
    "dates", [("12/01/2024", "13/01/2024"), ("1/12/24", "1/13/24"), ("2024/1/2", "2024/1/3")]
)
def test_one_order_holds_for_the_whole_column(read, dates):
    assert times(read(timed("ts", (f"{dates[0]} 23:59:58", f"{dates[1]} 00:00:01")))) == [0, 3]


def test_a_column_in_two_orders_is_refused(read):
    with pytest.raises(SettingError, match=r"line 3.*another order"):
        read(timed("ts", ("13/01/2024 23:59:58", "01/14/2024 00:00:01")))


@pytest.mark.parametrize("name", ["time", "Time (s)", "request_time", "t"])
@pytest.mark.parametrize("latencies", [(0.8, 0.3), (0, 0.3)])
def test_dates_are_the_arrivals_and_latencies_are_not(read, name, latencies):
    rows = "".join(
        f"{latency},{date},5,2\n" for latency, date in zip(latencies, DATES, strict=True)
    )
    assert times(read(f"{name},created_at,request_tokens,response_tokens\n{rows}")) == [0, 1.5]


def test_a_unit_does_not_make_latencies_arrivals(read):
    with pytest.raises(SettingError, match="latencies"):
        read(timed("time", (850, 430)), time_unit="ms")


def with_delimiter(delimiter, cells):
    rows = [("arrival_s", "input_len", "output_len"), *((f'"{cell}"', "5", "2") for cell in cells)]
    return "\n".join(map(delimiter.join, rows))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("0,750", "1,500", "2,25"), [0, 0.75, 1.5]),
        (("0", "1,500", "2,000.5"), [0, 1500, 2000.5]),
        (("0", "1.500", "2.000,5"), [0, 1500, 2000.5]),
        (("0", "1.500", "2.25"), [0, 1.5, 2.25]),
        (("0", "1 500", "1,000,000"), [0, 1500, 1e6]),
    ],
)
def test_one_decimal_mark_holds_for_the_whole_column(read, delimiter, cells, expected):
    assert times(read(with_delimiter(delimiter, cells))) == expected


@pytest.mark.parametrize(
    ("delimiter", "cells", "by_point", "by_comma"),
    [
        (",", ("0", "1,500"), 1500, 1.5),
        ("\t", ("0", "1,500"), 1500, 1.5),
        (";", ("0", "1.500"), 1.5, 1500),
        ("\t", ("0", "750", "1.500"), 750, 1500),
    ],
)
def test_a_mark_with_two_readings_needs_the_setting(read, delimiter, cells, by_point, by_comma):
    content = with_delimiter(delimiter, cells)
    with pytest.raises(SettingError, match=r"workload\.decimal"):
        read(content)
    assert times(read(content, decimal="point"))[-1] == by_point
    assert times(read(content, decimal="comma"))[-1] == by_comma


def test_counts_with_both_marks_for_thousands_are_refused(read):
    with pytest.raises(SettingError, match=r"workload\.decimal"):
        read('input_len,output_len\n1.500,1\n"2,000",1\n')


def test_a_column_with_both_decimal_marks_is_refused(read):
    with pytest.raises(SettingError, match=r"line 3.*marks"):
        read(with_delimiter(",", ("0.5", "1,5")))


@pytest.mark.parametrize(
    "header",
    [
        "arrival_time,input_len,output_len",
        "arrived_at,num_prefill_tokens,num_decode_tokens",
        "Timestamp,Request tokens,Response tokens",
    ],
)
def test_a_spreadsheets_dates_need_their_unit(read, header):
    content = f"{header}\n45611.760000,5,2\n45611.760694,5,2\n"
    with pytest.raises(SettingError, match=r"spreadsheet.*workload\.time_unit"):
        read(content)
    assert times(read(content, time_unit="days")) == [0, pytest.approx(60, abs=0.05)]


@pytest.mark.parametrize("first_two", [(2460323.5, 2460323.500694), (20240113, 20240201)])
def test_other_dates_that_are_written_as_numbers_are_not_seconds(read, first_two):
    rows = "".join(f"{date},5,2\n" for date in first_two)
    with pytest.raises(SettingError, match=r"may be.*dates.*workload\.time_unit"):
        read("arrival_time,input_len,output_len\n" + rows)


def test_two_columns_for_a_length_must_agree(read):
    header = "prompt_len,prompt_token_count,output_len\n"
    assert lengths(read(header + "7,7,1\n")) == [(7, 1)]
    with pytest.raises(SettingError, match=r"workload\.columns\.input_len=2"):
        read(header + "30,7,1\n")


@pytest.mark.parametrize("name", ["count", "num_requests", "Request count", "weight", "n"])
def test_a_count_is_said_and_repeats_rows_when_asked(read, name):
    content = f"input_len,output_len,{name}\n100,10,500\n200,20,3\n"
    assert lengths(read(content)) == LENGTHS
    assert "workload.columns.count=3" in said(read(content))
    assert lengths(read(content, {"count": 3})) == [LENGTHS[0]] * 500 + [LENGTHS[1]] * 3
    assert len(read(content, {"count": name}, num_requests=7).requests) == 7
    with pytest.raises(SettingError, match="2,000,000 requests"):
        read(content.replace("500", "9000000"), {"count": 3})


def turn(session, tokens, **others):
    return {"session_id": session, "input_length": tokens, "output_length": 20, **others}


def turns(trace):
    return [(row.time, row.input_len, row.think_s, row.after_s) for row in trace.requests]


def simulated(tmp_path, *overrides):
    """Return the rows of requests.csv for the trace that `read` wrote last."""
    trace = ["workload=trace", f"workload.path={tmp_path / 'trace'}", *overrides]
    assert sweep(tmp_path / "out", "executor=sim", "study=single", *QUIET, *trace) == 0
    (point,) = (tmp_path / "out/points").iterdir()
    return table(point, "requests.csv")


def test_each_turn_holds_its_session_so_far(read, tmp_path):
    read([turn("a", 1024), turn("a", 512), turn("a", 512, delay=2000)])
    rows = simulated(tmp_path)
    assert [int(row["input_tokens"]) for row in rows] == [1024, 1556, 2088]
    first, second, third = (float(row["arrival_s"]) for row in rows)
    assert first < second < third - 2


def test_the_settings_that_settle_a_file_reach_the_reader(read, tmp_path):
    with pytest.raises(SettingError):
        read("a,b,c\n24/01/13 23:59:58,1.000,2\n24/01/14 00:00:01,2.000,2\n")
    columns = [f"workload.columns.{choice}" for choice in ("time=1", "input_len=2", "output_len=c")]
    rows = simulated(tmp_path, *columns, "workload.date_order=ymd", "workload.decimal=comma")
    assert [float(row["arrival_s"]) for row in rows] == [0, 3]
    assert [int(row["input_tokens"]) for row in rows] == [1000, 2000]


def test_sessions_are_joined_in_the_order_of_their_first_turns(read):
    records = [
        turn("a", 1024, timestamp=2000),
        turn("b", 64, timestamp=1000),
        turn("a", 512, delay=250),
        turn(None, 8, timestamp=1500),
        turn("b", 32, timestamp=9000),
    ]
    assert turns(read(records)) == [
        (0, 64, None, 0),
        (0, 32, 0, 8),
        (0.5, 8, None, 0),
        (1, 1024, None, 0),
        (1, 512, 0.25, 0),
    ]


def test_genai_perfs_delay_follows_its_turn(read):
    trace = read([turn("a", 50, delay=1000), turn("a", 50, delay=2000), turn("a", 100)])
    assert [request.think_s for request in trace.requests] == [None, 1, 2]


@pytest.mark.parametrize(
    "records",
    [
        [turn("a", 512, hash_ids=[1]), turn("a", 1024, hash_ids=[1, 2])],
        [turn("a", 100, timestamp=0), turn("a", 150, timestamp=9000)],
        [turn("a", 100, timestamp=DATES[0]), turn("a", 50, timestamp=DATES[1])],
    ],
)
def test_a_session_that_may_hold_whole_prompts_needs_the_setting(read, records):
    with pytest.raises(SettingError, match=r"workload\.columns\.session=1"):
        read(records)
    assert read(records, {"session": 1}).requests[1].think_s == 0
    assert read(records, {"session": "none"}).requests[1].think_s is None


def test_the_sessions_of_other_formats_hold_whole_prompts(read):
    trace = read("Timestamp,Session ID,Request tokens,Response tokens\n0,a,9,2\n5,a,20,2\n")
    assert turns(trace) == [(0, 9, None, 0), (5, 20, None, 0)]
