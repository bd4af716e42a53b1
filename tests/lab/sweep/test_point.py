"""The points of one launch share one trace."""

import pytest

from batchline_lab.sweep import launch, point
from support.sweeps import SIMULATED, column, sweep

ROWS = "input_len,output_len\n5,2\n9,3\n"


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text(ROWS)
    return path


def sweep_trace(trace, *overrides):
    return sweep(trace.parent, *SIMULATED, "workload=trace", f"workload.path={trace}", *overrides)


def test_a_refused_trace_is_read_once_in_each_launch(trace, monkeypatch, capsys):
    reads = []
    read = point.read_trace
    monkeypatch.setattr(point, "read_trace", lambda **query: reads.append(1) or read(**query))
    trace.write_text(ROWS + "many,1\n")
    assert sweep_trace(trace, "chunk_size=32,64,128") == 1
    assert len(reads) == 1
    assert column(trace.parent, "status") == ["failed"] * 3
    printed = capsys.readouterr().err
    assert printed.count("the value is not a number") == printed.count("'many'") == 1
    assert "many" not in "".join(column(trace.parent, "error"))
    trace.write_text(ROWS)
    assert sweep_trace(trace) == 0


@pytest.mark.parametrize(
    ("edited", "grid", "second"),
    [
        (ROWS.replace("9", "8"), "chunk_size=32,64", "failed"),
        (ROWS.replace("9", "8"), "workload.num_requests=1,2", "failed"),
        (ROWS + "7,7\n", "chunk_size=32,64 workload.num_requests=2", "ok"),
    ],
)
def test_an_edit_in_mid_sweep_is_not_mixed_in(trace, monkeypatch, capsys, edited, grid, second):
    monkeypatch.setattr(launch, "track_point", lambda *_: trace.write_text(edited))
    sweep_trace(trace, *grid.split())
    assert column(trace.parent, "status") == ["ok", second]
    assert ("changed during the sweep" in capsys.readouterr().err) == (second == "failed")


def test_the_override_that_a_refusal_names_works_and_the_reading_is_printed(trace, capsys):
    trace.write_text(
        "Logged at (ms),input_len,output_len,latency\n0,5,2,1\n1500,9,3,1\nTotal,14,5,2"
    )
    assert sweep_trace(trace, "workload.columns.time=logged_at_ms") == 0
    printed = capsys.readouterr().out
    assert "Read 2 requests in the lengths format, recorded over 1.5 s." in printed
    assert "1 is time (ms, by its name)" in printed
    assert "Not used: 4." in printed
    assert "Line 4 is a total" in printed
    assert column(trace.parent, "workload.columns.time") == ["logged_at_ms"]

    assert sweep_trace(trace) == 1
    assert "workload.columns.time=1" in capsys.readouterr().err
    assert sweep_trace(trace, "workload.columns.time=1") == 0
    assert sweep_trace(trace, 'workload.columns.time="Logged at (ms)"') == 0
