"""The public data's recipes, on tiny made-up sources in their publishers' layouts."""

import csv
import json
import re
import subprocess

import pytest

import prepare_data
from batchline_lab.simulation.public_data import end_to_end, whole_files
from batchline_lab.simulation.public_data import prepare as preparation
from batchline_lab.simulation.public_data.sources import Recipe, Source, as_csv
from support.sweeps import ROOT

RECIPES = {recipe.target: recipe for recipe in preparation.RECIPES}
TRACE = b"arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,5,2\n"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", "-C", folder, *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def rows_of(target, *sources):
    return list(csv.DictReader(RECIPES[target].convert(*sources).decode().splitlines()))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A repository whose one commit is the stated one, with recipes that expect it."""
    folder = tmp_path / "clone"
    folder.mkdir()
    (folder / "a.csv").write_bytes(TRACE)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "first")
    source = Source("vidur", git(folder, "rev-parse", "HEAD"), "a.csv")
    recipes = [Recipe("traces/a.csv", (source,)), Recipe("b.csv", (source, whole_files.SARATHI))]
    expected = {"traces/a.csv": preparation.checksum(TRACE)}
    monkeypatch.setattr(preparation, "RECIPES", recipes)
    monkeypatch.setattr(preparation, "expected_checksums", lambda: expected)
    return folder


def prepare(clone, *flags):
    return prepare_data.main([str(clone.parent / "data"), "--vidur", str(clone), *flags])


def test_a_file_is_read_at_its_commit_and_the_rest_are_skipped(clone, capsys):
    (clone / "a.csv").write_text("later")
    git(clone, "commit", "-am", "second")
    assert prepare(clone) == 0
    assert prepare(clone) == 0
    assert (clone.parent / "data/traces/a.csv").read_bytes() == TRACE
    printed = capsys.readouterr().out
    assert "verified   traces/a.csv" in printed
    assert "1 for want of --sarathi" in printed


def test_a_clone_without_the_commit_is_refused(clone, monkeypatch, capsys):
    monkeypatch.setattr(preparation, "RECIPES", [RECIPES["traces/vidur_splitwise_conv.csv"]])
    assert prepare(clone) == 1
    assert f"holds commit {whole_files.VIDUR.commit} of microsoft/vidur" in capsys.readouterr().err


def test_a_partial_clone_does_not_fetch(clone, capsys):
    git(clone, "config", "uploadpack.allowFilter", "true")
    git(clone.parent, "clone", "--filter=blob:none", "--no-checkout", clone.as_uri(), "partial")
    assert prepare(clone.parent / "partial") == 1
    assert "failed     traces/a.csv" in capsys.readouterr().err


def test_a_different_file_is_written_only_on_request(clone, capsys):
    made = clone.parent / "data/traces/a.csv"
    (clone / "a.csv").write_text("edited")
    assert prepare(clone, "--working-tree") == 1
    assert "checksum" in capsys.readouterr().err
    assert not made.exists()
    assert prepare(clone, "--working-tree", "--allow-different") == 0
    assert "different  traces/a.csv" in capsys.readouterr().out
    assert prepare(clone) == 1
    assert "move it away" in capsys.readouterr().err
    assert made.read_text() == "edited"


def test_windows_line_endings_are_the_same_file(clone):
    (clone / "a.csv").write_bytes(TRACE.replace(b"\n", b"\r\n"))
    assert prepare(clone, "--working-tree") == 0


def test_ten_rows_come_out_of_the_notebook():
    def cell(name, tokens):
        printed = [
            "   TIMESTAMP  ContextTokens  GeneratedTokens\n",
            f"0  2024-01-01 00:00:00.5+00:00  {tokens}  3\n",
            "...  ...  ...  ...\n",
            "\n",
            "[9 rows x 3 columns]",
        ]
        return {"source": [f'df_traces["{name}"]'], "outputs": [{"data": {"text/plain": printed}}]}

    notebook = json.dumps({"cells": [cell("Coding", 7), cell("Conversation", 8)]})
    assert rows_of("traces/azure_2024_conv_10rows.csv", notebook.encode()) == [
        {"TIMESTAMP": "2024-01-01 00:00:00.5+00:00", "ContextTokens": "8", "GeneratedTokens": "3"}
    ]


def test_data_sheets_become_rows():
    fields = whole_files.SHEET_FIELDS
    sheet = {part: {name: len(name) for name in names} for part, names in fields.items()}
    rows = rows_of("gpu/gpu_specs.csv", *[json.dumps(sheet).encode()] * 3)
    assert [row["gpu"] for row in rows] == ["H100-SXM", "H200-SXM", "B200-SXM"]
    assert (rows[0]["power"], rows[0]["pcie_bw"]) == ("5", "7")
    with pytest.raises(ValueError, match=r"h100_sxm\.yaml has no gpu\.mem_bw"):
        rows_of("gpu/gpu_specs.csv", *[b"gpu: {}"] * 3)


def test_operator_timings_are_filtered_and_rounded(tmp_path):
    arrow = pytest.importorskip("pyarrow", reason="the data extra is not installed")
    from pyarrow.parquet import write_table

    def subset(*rows):
        write_table(arrow.Table.from_pylist(list(rows)), tmp_path / "table")
        target = "gpu/ops/aic_h100_vllm0.24.0_context_attention.csv"
        return rows_of(target, (tmp_path / "table").read_bytes())

    kept = {"num_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "window_size": 0}
    row = kept | {"device": "H100", "latency": 1 / 3}
    others = [row | {"num_key_value_heads": 2}, row | {"head_dim": 64}, row | {"window_size": 128}]
    assert subset(*others, row) == [{k: str(v) for k, v in kept.items()} | {"latency": "0.333333"}]
    with pytest.raises(ValueError, match="none of the rows"):
        subset(others[0])
    with pytest.raises(ValueError, match="no column num_heads, num_key_value_heads"):
        subset({"latency": 1.0})


def silicon_sample():
    qwen = {
        "silicon_data_source": "source_file=data/h100_sxm/vllm/a.csv; silicon_concurrency=16",
        "system": "h100_sxm",
        "model_path": "Qwen/Qwen3-32B",
        "mode": "agg",
        "batch_size": 4,
        "silicon_ttft_ms": 100 / 3,
        "silicon_tpot_ms": 10 / 3,
    }
    minimax = qwen | {
        "silicon_data_source": "source_file=2026-01-01.csv; measured=2026-01-02T03:04:05Z",
        "model_path": "MiniMaxAI/MiniMax-M2.5",
        "precision": "fp8",
    }
    runs = [
        qwen | {"mode": "disagg", "silicon_tpot_ms": 1},
        qwen,
        minimax,
        minimax,
        minimax | {"precision": "fp4", "silicon_tpot_ms": 2},
    ]
    return as_csv(end_to_end.SILICON_COLUMNS, runs)


def argonne_results(first_line=2):
    def run(line):
        model = "meta-llama/Meta-Llama-3-8B"
        if 1327 <= line < 1347:
            model = "meta-llama/Meta-Llama-3-70B"
        if 1375 <= line < 1395:
            model = "mistralai/Mixtral-8x7B-v0.1"
        cells = ("Nvidia H100 GPU", 4, "vLLM" if line > 1500 else "TensorRT-LLM", model, 128, 2, 3)
        return dict(zip(end_to_end.ARGONNE_COLUMNS, cells, strict=True))

    return as_csv(end_to_end.ARGONNE_COLUMNS, [run(line) for line in range(first_line, 1700)])


def cells(row, columns):
    return " ".join(row[column] for column in columns.split())


def test_the_first_end_to_end_table():
    loop, *batches = rows_of("gpu/e2e_points.csv", silicon_sample(), argonne_results())
    assert cells(loop, "id source_line gpu dtype concurrency") == "1 3 H100-SXM unstated 16"
    assert cells(loop, "ttft_ms tpot_ms") == "33.333 3.3333"
    assert len(batches) == 111
    assert cells(batches[-1], "id engine batch_latency_s output_tok_s") == "822 vllm 3.0 85.33"


def test_the_second_end_to_end_table():
    loop, *batches = rows_of("gpu/e2e_points_2.csv", silicon_sample(), argonne_results())
    assert cells(loop, "id harness measured tpot_ms") == "10004 inferencex 2026-01-02 3.33333"
    assert cells(loop, "concurrency flag") == "4 concurrency_from_batch_size"
    assert len(batches) == 40
    assert cells(batches[0], "id harness output_tok_s") == "21375 argonne 85.3333"


def test_a_changed_source_is_named():
    with pytest.raises(ValueError, match=r"lines 1276 to 1326 of Plots/All_results\.csv"):
        rows_of("gpu/e2e_points.csv", silicon_sample(), argonne_results(first_line=3))
    with pytest.raises(ValueError, match=r"silicon_sample\.csv has no column isl"):
        rows_of("gpu/e2e_points.csv", silicon_sample().replace(b"isl", b"x"), argonne_results())


def test_every_file_has_a_checksum_and_the_manual_fetches_every_commit():
    assert preparation.expected_checksums().keys() == RECIPES.keys()
    commits = {source.commit for recipe in RECIPES.values() for source in recipe.sources}
    documented = re.findall(r"\b[0-9a-f]{40}\b", (ROOT / "docs/data.md").read_text())
    assert set(documented) == commits - {"HEAD"}


def test_the_checksums_are_those_of_the_public_data(public_data):
    expected = preparation.expected_checksums()
    present = [target for target in expected if (public_data / target).exists()]
    assert present
    for target in present:
        assert preparation.checksum((public_data / target).read_bytes()) == expected[target], target
