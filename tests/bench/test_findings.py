"""Findings print and save, and each benchmark's keys are those of its table in the paper.

The slow measurements are replaced by toy ones: only the names, targets and keys are compared.
"""

import math

import pytest
import torch
from pydantic import TypeAdapter

import kernel_errors
import validate_simulator
from batchline_lab.simulation.validation.left_out import LeftOutError
from batchline_lab.simulation.validation.replays import Comparison, Means
from harness.findings import Finding, report
from support.commands import run_main
from support.sweeps import ROOT, table
from validate_simulator import TraceCost

COMMITTED = ROOT / "paper/tables"


def test_a_report_prints_names_and_saves_keys_last(tmp_path, capsys):
    findings = [Finding("speed, median", 1.23456, 1, 2), Finding("peak", 3, most=2, key="peak_gb")]
    assert report(findings, tmp_path / "findings.csv") == 1
    assert capsys.readouterr().out.splitlines() == [
        f"{'speed, median':76}     1.235  at least 1, at most 2",
        f"{'peak':76}         3  at most 2  MISSED",
    ]
    assert (tmp_path / "findings.csv").read_text().splitlines() == [
        "name,value,least,most,key",
        '"speed, median",1.235,1,2,',
        "peak,3.0,,2,peak_gb",
    ]


def test_a_target_that_was_not_measured_says_so_and_is_not_missed(tmp_path, capsys):
    assert report([Finding("speed", None, least=1)], tmp_path / "findings.csv") == 0
    assert capsys.readouterr().out == f"{'speed':76} not measured  at least 1\n"
    assert table(tmp_path, "findings.csv")[0]["value"] == ""


@pytest.mark.parametrize(("value", "status"), [(0.9, 1), (1, 0), (2, 0), (2.1, 1), (math.nan, 1)])
def test_the_status_says_whether_a_target_was_missed(value, status):
    assert report([Finding("ratio", value, least=1, most=2)]) == status


@pytest.fixture
def assert_as_committed(tmp_path):
    def without_values(folder, file):
        return [row | {"value": None} for row in table(folder, file)]

    def check(findings, file):
        """`findings` is None where a command has written the file."""
        if findings is not None:
            report(findings, tmp_path / file)
        assert without_values(tmp_path, file) == without_values(COMMITTED, file)
        keys = [row["key"] for row in table(tmp_path, file)]
        assert all(keys)
        assert len(set(keys)) == len(keys)

    return check


def test_kernel_errors_writes_small_errors_under_its_keys(
    assert_as_committed, monkeypatch, tmp_path
):
    monkeypatch.setattr(kernel_errors, "KV_LENS", (5,))
    monkeypatch.setattr(kernel_errors, "Q_LENS", (5,))
    run_main(kernel_errors, "--csv", tmp_path / "kernel_errors.csv")
    assert_as_committed(None, "kernel_errors.csv")
    assert all(0 < float(row["value"]) < 0.1 for row in table(tmp_path, "kernel_errors.csv"))


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="importing the audit turns on the interpreter"
)
def test_traffic_audit_keys(assert_as_committed, monkeypatch, tmp_path):
    import traffic_audit

    toy = traffic_audit.audited_case("paged_decode", kv_lens=[5])
    trace = traffic_audit.audit(toy)
    monkeypatch.setattr(traffic_audit, "audited_case", lambda *_, **__: toy)
    monkeypatch.setattr(traffic_audit, "audit", lambda case: trace)
    monkeypatch.setattr(traffic_audit, "where_installed", lambda vllm_findings: [])
    monkeypatch.setattr(traffic_audit, "hopper_balance", lambda prompts: 1.0)
    monkeypatch.setattr(traffic_audit, "count_compilations", lambda: 1)
    assert run_main(traffic_audit, "--csv", tmp_path / "traffic_audit.csv") == 1  # no balance
    assert_as_committed(None, "traffic_audit.csv")


def test_rtx4090_keys(assert_as_committed):
    means = Means(real_ms=1, simulated_ms=1)
    toy = Comparison(means={"tpot": means, "ttft": means}, series=[])
    assert_as_committed(validate_simulator.rtx4090_findings(toy), "simulator_rtx4090.csv")


def test_local_keys(assert_as_committed):
    ratios = dict.fromkeys(validate_simulator.LOCAL_SCHEDULES, 1.0)
    assert_as_committed(validate_simulator.local_findings(ratios), "simulator_local.csv")


def test_speed_keys(assert_as_committed):
    toy = TraceCost(seconds_taken=1, seconds_simulated=1, peak_gb=1)
    assert_as_committed(validate_simulator.speed_findings(toy, toy), "simulator_speed.csv")


def test_the_left_out_table_with_its_keys_follows_from_the_committed_points(tmp_path):
    points = [
        TypeAdapter(LeftOutError).validate_python(row | {"ttft_error": row["ttft_error"] or None})
        for row in table(COMMITTED, "simulator_left_out_points.csv")
    ]
    report(validate_simulator.left_out_findings(points), tmp_path / "simulator_left_out.csv")
    derived = table(tmp_path, "simulator_left_out.csv")
    assert len(derived) == 36
    assert derived == table(COMMITTED, "simulator_left_out.csv")[:36]
