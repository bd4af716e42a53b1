import csv
import json
import time

import pytest
import torch

import end_to_end
import engine_peers
from batchline import LLM, SamplingParams
from cpu_engines import scaled_down
from cpu_engines.oracle import Oracle
from cpu_engines.ours import KernelClock
from cpu_engines.turns import Setup, Turn, converted, take_turns
from end_to_end import BFLOAT16, FLOAT32, turn_findings
from harness.workloads import BenchRequest
from support.commands import run_main
from support.tiny_models import oracle, random_prompts


def turns(*seconds, kernel_share=None):
    return [
        Turn(each, 1.0, [[1, 2], [3]], kernel_share and kernel_share * each) for each in seconds
    ]


def setup_for(model, **fields):
    return Setup(model, slots=2, threads=1, max_tokens=9, **fields)


def test_each_target_is_judged():
    taken = {
        FLOAT32: turns(1, 2, 4, kernel_share=0.91),
        "openvino-exact": turns(1.4, 2.8, 9),
        BFLOAT16: turns(1, 1, 1, kernel_share=0.93),
        "openvino-bfloat16": turns(1.3, 1.3, 1.3),
        "openvino-defaults": turns(0.9, 0.9, 0.9),
    }
    equal = dict.fromkeys(taken, 1) | {BFLOAT16: 0}
    missed = {each.name: each.value for each in turn_findings(taken, equal) if each.missed()}
    assert missed == pytest.approx(
        {
            f"{FLOAT32}: of 2 outputs, equal to float32's": 1,
            f"{FLOAT32}: Python's share of the time": 0.09,
            f"{FLOAT32}: speed over openvino-exact": 1.4,
            f"{BFLOAT16}: speed over openvino-defaults": 0.9,
        }
    )


def test_the_oracle_counts_only_whole_greedy_outputs(tiny_model):
    (prompt,) = random_prompts(5)
    ((right, _),) = oracle(tiny_model, [prompt], 3)
    wrong = [*right[:2], right[2] ^ 1]
    verifier = Oracle(tiny_model)
    outputs = (wrong, right[:2], right, wrong, right)
    counts = [verifier.count_equal([BenchRequest(prompt, 3)], [output]) for output in outputs]
    assert counts == [0, 0, 1, 0, 1]


def test_the_kernel_clock_stands_still_in_python(tiny_model):
    llm = LLM(tiny_model, backend="cpu", num_blocks=8)
    clock = KernelClock()
    with clock.running():
        llm.generate([[1, 2]], SamplingParams(max_tokens=2))
        in_kernels = clock.seconds
        torch.ones(9).sum()
        time.sleep(0.01)
    llm.generate([[1, 2]], SamplingParams(max_tokens=2))
    assert clock.seconds == in_kernels > 0


def test_a_conversion_is_kept_unless_it_was_cut_short_or_the_model_changed(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    setup = setup_for(str(model), converted=str(tmp_path / "kept"))

    def fail(target):
        target.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        converted(setup, "form", fail)
    assert converted(setup, "form", lambda target: target.write_text("old")).read_text() == "old"
    assert converted(setup, "form", fail).read_text() == "old"
    (model / "config.json").touch()
    assert converted(setup, "form", lambda target: target.write_text("new")).read_text() == "new"


def test_an_engine_that_dies_is_named():
    with pytest.raises(SystemExit, match=r"absent \(float32\) ended with status 1"):
        take_turns({"peer": setup_for("", module="absent")}, [BenchRequest([1], 1)], repeats=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "openvino-exact"], "needs --peers to name a Python that has openvino_genai"),
        (["--peers", "no/such/python"], "--peers must name a Python interpreter"),
        (["--workload", "empty.json"], "--workload needs requests"),
    ],
)
def test_bad_arguments_are_refused(monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.json").write_text("[]")
    with pytest.raises(SystemExit, match=message):
        run_main(end_to_end, *arguments)


@pytest.mark.slow
def test_the_command_without_peers(tiny_model, tmp_path, capsys):
    requests = [{"prompt_ids": prompt, "max_new_tokens": 6} for prompt in random_prompts(30, 4, 9)]
    workload = tmp_path / "workload.json"
    workload.write_text(json.dumps(requests))
    table = tmp_path / "findings.csv"
    run_main(end_to_end, "--model", tiny_model, "--workload", workload, "--csv", table)
    assert "left out: llama.cpp-float32" in capsys.readouterr().out
    rows = csv.DictReader(table.read_text().splitlines())
    found = {row["name"]: float(row["value"]) for row in rows}
    assert found[f"{FLOAT32}: of 3 outputs, equal to float32's"] == 3
    assert 0 < found[f"{FLOAT32}: Python's share of the time"] < 1
    assert (
        0
        < found[f"{BFLOAT16}: RMS logit error"]
        < found["transformers in bfloat16: RMS logit error"]
    )


def test_a_scaled_down_family_and_a_model_are_refused_together(capsys):
    with pytest.raises(SystemExit):
        run_main(engine_peers, "--scaled-down", "gemma3", "--model", "other")
    assert "either --scaled-down or --model" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("family", scaled_down.CONFIGS)
def test_a_scaled_down_family_gives_transformers_tokens(family, tmp_path, monkeypatch):
    monkeypatch.setattr(scaled_down, "SHARED", {"hidden_size": 32, "vocab_size": 300})
    requests = [{"prompt_ids": prompt, "max_new_tokens": 4} for prompt in random_prompts(30, 4)]
    workload = tmp_path / "workload.json"
    workload.write_text(json.dumps(requests))
    table = tmp_path / "findings.csv"
    flags = ["--scaled-down", family, "--peer-batchers", "continuous", "--workload", workload]
    run_main(engine_peers, *flags, "--csv", table)
    rows = {row["name"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert float(rows["transformers_continuous: requests with Batchline's tokens"]["value"]) == 2
    assert float(rows["transformers_continuous: Batchline's speed over it"]["least"]) == 2
    assert not any("static" in name for name in rows)
