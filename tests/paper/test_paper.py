"""Every study composes and runs at toy size, and the paper builds from the committed tables."""

import re

import pytest

import build_pdf
import draw_figures
import reproduce
from support.sweeps import QUIET, ROOT, sweep, table

STUDIES = sorted(path.stem for path in (ROOT / "conf/study").glob("*.yaml"))


def test_every_study_is_reproduced_and_has_a_table():
    assert set(STUDIES) == {*reproduce.STUDIES, "default", "single"}
    assert all(table(reproduce.TABLES, f"{name}.csv") for name in reproduce.STUDIES)


@pytest.mark.parametrize("study", STUDIES)
def test_a_study_runs_at_toy_size(study, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    overrides = [f"study={study}", "workload.num_requests=2", "repeats=1", *QUIET]
    if study in reproduce.FROM_TRACES:
        overrides.append("workload.path=docs/examples/twenty_requests.csv")
    elif study not in reproduce.SIMULATED:
        overrides.append(f"model.path={tiny_model}")
    if study == "policies_70b":
        overrides += ["workload.concurrency=10", "max_num_seqs=16"]
    assert sweep(tmp_path, *overrides) == 0
    assert {row["completed"] for row in table(tmp_path)} == {"2"}


def test_a_simulated_table_reproduces_and_missing_data_keeps_the_committed_one(
    tmp_path, monkeypatch, capsys
):
    committed = (reproduce.TABLES / "reservation.csv").read_text()
    monkeypatch.setattr(reproduce, "TABLES", tmp_path)
    monkeypatch.setenv("BATCHLINE_DATA", str(tmp_path / "absent"))
    monkeypatch.setattr(
        "sys.argv",
        ["reproduce.py", "--only", "azure", "reservation", "--work", str(tmp_path / "work")],
    )
    reproduce.main()
    assert (
        "azure: kept its committed table" in capsys.readouterr().out
        and not (tmp_path / "azure.csv").exists()
    )
    assert (tmp_path / "reservation.csv").read_text() == committed


def test_the_figures_and_the_pdf_build(tmp_path):
    drawn = draw_figures.draw_all(tmp_path)
    assert {path.name for path in drawn} == {
        path.name for path in (ROOT / "paper/figures").iterdir()
    }
    build_pdf.build(tmp_path / "paper.pdf")
    assert 6 <= len(re.findall(rb"/Type\s*/Page\b", (tmp_path / "paper.pdf").read_bytes())) <= 8
