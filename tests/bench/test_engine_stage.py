"""The GPU suite's engine stage: its arithmetic, its load, and vLLM's turn."""

import os
import random
import time

import pytest
import torch

from batchline import SamplingParams
from batchline.config import EngineConfig
from batchline.scheduling import Request, make_scheduler
from batchline.scheduling.plan import SpanResult
from gpu_stages.engine import give_vllm_its_turn, idle_share, measure_idle_share
from gpu_stages.engine_loads import loads, mixed_load, settings, throughput
from gpu_stages.stage import Stage
from gpu_suite import SOURCES
from support.sweeps import ROOT

STAND_IN = ROOT / "tests/support/peers/whole_engine"


@pytest.mark.parametrize("origin", [0, 1_790_000_000 * 10**9], ids=["zero", "since 1970"])
def test_the_idle_share_is_that_of_moments_which_no_interval_covers(origin):
    draw = random.Random(0).randint
    for count in range(1, 40):
        starts = [origin + draw(0, 90) for _ in range(count)]
        work = [(start, start + draw(1, 10)) for start in starts]
        busy = {moment for interval in work for moment in range(*interval)}
        assert idle_share(work, wall_ns=100) == pytest.approx(1 - len(busy) / 100)


def test_an_empty_trace_is_an_error_and_not_an_idle_device():
    with pytest.raises(RuntimeError, match="saw no work"):
        idle_share([], wall_ns=100)


def test_a_sleep_counts_as_idle():
    def work_then_sleep():
        start = time.perf_counter()
        torch.ones(64, 64).sum()
        worked = time.perf_counter() - start
        time.sleep(0.05 + 10 * worked)

    share = measure_idle_share(work_then_sleep, torch.device("cpu"))
    assert 0.9 < share < 1


@pytest.mark.parametrize("toy", [True, False])
def test_the_mixed_load_has_mixed_steps(toy):
    config = EngineConfig(**settings(toy)._asdict())
    scheduler = make_scheduler(config, config.num_blocks, config.max_model_len)
    for number, request in enumerate(mixed_load(toy).requests):
        params = SamplingParams(max_tokens=request.max_new_tokens)
        scheduler.add(Request(id=number, prompt=request.prompt_ids, params=params, arrival=0))
    mixed = []
    while scheduler.has_work():
        plan = scheduler.plan(0, False)
        mixed.append(len({len(span.tokens) == 1 for span in plan.spans}) == 2)
        results = [SpanResult(() if span.sample_at is None else (1,)) for span in plan.spans]
        scheduler.commit(plan, results, 0)
    assert sum(mixed) / len(mixed) >= 0.3


def test_no_two_prompts_of_a_load_are_alike():
    for load in loads(toy=False):
        assert len({tuple(request.prompt_ids[:16]) for request in load.requests}) == len(
            load.requests
        )
        assert all(
            len(set(request.prompt_ids)) > len(request.prompt_ids) / 2 for request in load.requests
        )


def test_an_engine_that_stops_early_gets_no_speed():
    with pytest.raises(RuntimeError, match="number of tokens"):
        throughput(lambda requests: [[0]] * len(requests), mixed_load(toy=True))


def vllm_rows(folder, monkeypatch, package_folder, seconds):
    monkeypatch.syspath_prepend(package_folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([*SOURCES, str(package_folder)]))
    stage = Stage("engine", folder, rehearse=True, deadline=time.time() + seconds)
    give_vllm_its_turn(stage)
    assert not stage.failed
    rows = stage.rows()
    assert [(row["engine"], row["load"]) for row in rows] == [
        ("vllm", "mixed"),
        ("vllm", "uniform"),
    ]
    return rows


def test_vllm_runs_every_load_in_its_own_process(tmp_path, monkeypatch):
    for row in vllm_rows(tmp_path, monkeypatch, STAND_IN, seconds=300):
        assert "error" not in row
        assert row["output_tokens_per_s"] > 0


def test_a_load_that_vllm_does_not_reach_says_why(tmp_path, monkeypatch):
    for row in vllm_rows(tmp_path, monkeypatch, STAND_IN, seconds=0.01):
        assert row["error"].startswith("TimeoutExpired")
