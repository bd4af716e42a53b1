"""The GPU suite's check of the engine passes ours, and fails one with a planted fault."""

import time
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from batchline import LLM
from batchline.runtime import executor
from batchline.runtime.backends.base import PagedLayer
from batchline.runtime.batch import Batch, BatchBuilder
from batchline.runtime.graphs.shapes import GraphShapes
from batchline.runtime.graphs.static_batch import StaticBatch
from gpu_stages import engine, engine_check
from gpu_stages.engine import CASCADE_MODES, CHECKS, check_engine
from gpu_stages.engine_check import Agreement, generate_watched, saved_model, workload
from gpu_stages.stage import Stage
from support.stand_in_gpu import stand_in_gpu

EVERYTHING_ON = CASCADE_MODES[0]
slow = pytest.mark.slow


def wrapped(owner, name, wrapper):
    """The wrapper is given the real function, and then its arguments."""
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *args: wrapper(real, *args))


def in_each_batch(spoil):
    def build(real, builder, spans, *rest):
        batch = real(builder, spans, *rest)
        spoil(batch)
        return batch

    return wrapped(BatchBuilder, "build", build)


def overlap_feeds_another_token():
    def build(real, builder, spans, last, scoring):
        return real(builder, spans, last and last._replace(tokens=last.tokens ^ 1), scoring)

    return wrapped(BatchBuilder, "build", build)


def a_cascade_drops_a_block():
    return in_each_batch(lambda batch: batch.cascade and batch.cascade.prefix_lens.sub_(16))


def a_replay_keeps_old_positions():
    """A graph's first replay is right, so the engine's own comparison with eager passes."""
    first = {}

    def load(real, static, batch, shape):
        old = first.setdefault((shape, batch.positions.shape), batch.positions)
        real(static, replace(batch, positions=old), shape)

    return wrapped(StaticBatch, "load", load)


def a_chunk_counts_positions_from_zero():
    def build(real, builder, spans, *rest):
        spans = [
            span._replace(positions=range(len(span.tokens))) if len(span.tokens) > 1 else span
            for span in spans
        ]
        return real(builder, spans, *rest)

    return wrapped(BatchBuilder, "build", build)


def a_prefix_hit_reads_the_wrong_block():
    def build(real, builder, spans, *rest):
        spans = [
            span._replace(blocks=(span.blocks[1], *span.blocks[1:]))
            if span.request_id == 2 and span.start < span.prompt_length
            else span
            for span in spans
        ]
        return real(builder, spans, *rest)

    return wrapped(BatchBuilder, "build", build)


def the_sampler_passes_over_the_best_token():
    def sample(real, logits, *rest):
        return real(logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf), *rest)

    return wrapped(executor, "sample", sample)


def attention_rounds_to_float16():
    return wrapped(PagedLayer, "attention", lambda real, *args: real(*args).half().float())


def no_graph_fits():
    return patch.object(GraphShapes, "fit", return_value=None)


def the_backend_ignores_the_cascade():
    return patch.object(Batch, "cascade_for", return_value=None)


def checked_row(folder, dtype, fault):
    """The fault is in the engine under test alone, and not in the reference that judges it."""

    def generate(real, *args):
        with fault():
            return real(*args)

    stage = Stage("engine", folder, rehearse=True, deadline=time.time())
    with wrapped(engine, "generate_watched", generate):
        check_engine(stage, [(dtype, EVERYTHING_ON)])
    (row,) = stage.rows()
    assert stage.failed == ("error" in row)
    return row


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=slow)])
def test_our_engine_passes(tmp_path, dtype):
    row = checked_row(tmp_path, dtype, fault=nullcontext)
    assert "error" not in row
    assert 0 < row["logprob_error"] < row["tolerance"] < 0.1


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs the interpreter")
def test_replays_that_run_no_python_are_counted_with_their_cascades(tmp_path):
    with stand_in_gpu() as gpu, patch.object(executor.ModelExecutor, "warm_up"):
        row = checked_row(tmp_path, "float32", fault=nullcontext)
    assert "error" not in row
    assert gpu.replays > row["graph_steps"] > 0
    assert row["cascade_steps"] == 3  # as many as where each replay runs the Python again


@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        (a_cascade_drops_a_block, "bfloat16"),
        pytest.param(a_replay_keeps_old_positions, "bfloat16", marks=slow),
        pytest.param(overlap_feeds_another_token, "bfloat16", marks=slow),
        pytest.param(a_chunk_counts_positions_from_zero, "bfloat16", marks=slow),
        pytest.param(a_prefix_hit_reads_the_wrong_block, "bfloat16", marks=slow),
        pytest.param(the_sampler_passes_over_the_best_token, "bfloat16", marks=slow),
        pytest.param(attention_rounds_to_float16, "float32", marks=slow),
    ],
)
def test_a_wrong_engine_fails(tmp_path, fault, dtype):
    assert "differs from backend=reference" in checked_row(tmp_path, dtype, fault)["error"]


@slow
@pytest.mark.parametrize(
    ("fault", "unused"),
    [(no_graph_fits, "graph_steps"), (the_backend_ignores_the_cascade, "cascade_steps")],
)
def test_right_tokens_by_another_path_fail(tmp_path, fault, unused):
    assert f"{unused} is 0" in checked_row(tmp_path, "float32", fault)["error"]


@pytest.mark.parametrize("figures", [(torch.nan, 0), (0, torch.nan), (0.11, 0), (0, 0.21)])
def test_either_figure_alone_fails(figures):
    Agreement(logprob_error=0.1, token_gap=0.2, tolerance=0.1).verify()
    with pytest.raises(AssertionError, match="differs"):
        Agreement(*figures, tolerance=0.1).verify()


@slow
@pytest.mark.parametrize("overlap", [True, False])
def test_the_gpus_requests_reach_every_path_that_the_scheduler_decides(overlap):
    load = workload(toy=False)._replace(layers=1, heads=1, kv_heads=1)
    mode = EVERYTHING_ON._replace(overlap=overlap)
    cascades = []
    with (
        saved_model(load) as folder,
        patch.object(engine_check, "LLM", lambda *a, **k: LLM(*a, **k | {"backend": "reference"})),
        engine_check.open_engine(folder, load, mode, "float32") as llm,
        in_each_batch(lambda batch: cascades.append(batch.cascade is not None)),
        patch.object(llm.executor, "warm_up"),
    ):
        _, usage = generate_watched(llm, load.requests, graphs=False)
    assert usage.chunked_steps >= 4 and usage.prefix_hit_steps >= 4
    assert bool(usage.overlapped_steps) == overlap
    assert sum(cascades) >= 10


def test_both_dtypes_are_checked_with_everything_on_and_every_timed_mode_is_checked():
    assert {dtype for dtype, mode in CHECKS if all(mode)} == {"bfloat16", "float32"}
    assert {mode for dtype, mode in CHECKS if dtype == "bfloat16"} >= set(engine.MODES)
