"""The prices of latent attention, shared experts and Gemma's layers."""

from dataclasses import replace
from statistics import median

import pytest

from batchline.config import EngineConfig
from batchline.scheduling.plan import synthetic_span as span
from batchline.spec.loading import load_spec
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.expected_error import LATENT_VALIDATION, Validation
from batchline_lab.simulation.fitting.operator_timings import latent_timings
from batchline_lab.simulation.fitting.published_runs import read_deepseek_runs, read_runs
from batchline_lab.simulation.hardware import LATENT_OPERATORS, Overhead, load_hardware
from batchline_lab.simulation.operators import AttentionWork, StepWork
from batchline_lab.simulation.validation import deepseek, replays
from support.sweeps import ROOT, table

DEEPSEEK = load_spec("deepseek-ai/DeepSeek-V3", prefer_built_in=True)
GEMMA = load_spec("google/gemma-4-26B-A4B", prefer_built_in=True)


def costs(spec=DEEPSEEK, gpu="h200", gpus=8, weight_dtype="fp8", **options):
    hardware = load_hardware(gpu) if isinstance(gpu, str) else gpu
    return CostModel(
        spec, hardware, Overhead(), tensor_parallel=gpus, weight_dtype=weight_dtype, **options
    )


@pytest.mark.parametrize("gpus", [1, 8])
def test_every_gpu_reads_the_whole_latent_cache_once(gpus):
    near, far = (costs(gpus=gpus).step([span(cached, 1)]) for cached in (100, 1100))
    assert far.bytes_read - near.bytes_read == pytest.approx(1000 * 61 * 576 * 2)


def test_a_token_uses_37_billion_weights_and_only_some_are_divided():
    whole, share = (costs(gpus=gpus).step([span(0, 1)]) for gpus in (1, 8))
    assert whole.useful_flops == share.useful_flops == pytest.approx(2 * 36.6e9, rel=0.005)
    down_projections = 61 * 7168 * (1536 + 576)
    divided = whole.bytes_read - down_projections
    assert share.bytes_read == pytest.approx(down_projections + divided / 8, rel=1e-3)


def test_a_shared_expert_costs_what_a_routed_one_does():
    layer = DEEPSEEK.layers[-1]
    nine_routed = replace(layer, mlp=replace(layer.mlp, shared=None, active=9))
    shared, routed = (costs(replace(DEEPSEEK, layers=(each,))) for each in (layer, nine_routed))
    assert shared.step([span(0, 1)]) == pytest.approx(routed.step([span(0, 1)]))


def test_a_chunk_pays_to_expand_its_cached_context():
    model = costs()
    first, later = (model.step([span(cached, 2)]).seconds for cached in (0, 100_000))
    expansion_flops = 61 * 2 * 100_000 * 512 * 16 * 256
    assert later - first > expansion_flops / model.hardware.peak_flops["fp8"]


def test_draft_tokens_add_to_a_latent_decodes_arithmetic():
    def attention_seconds(draft_tokens):
        works = [AttentionWork(64, keys, 0, 0, 0, 0, 0, draft_tokens) for keys in (64, 64 * 8192)]
        near, far = (costs(gpus=1).price(StepWork(64, 64, 64, [work])) for work in works)
        return far.seconds - near.seconds

    assert 3 < attention_seconds(3 * 64) / attention_seconds(0) < 4


@pytest.mark.parametrize("gpu", ["h100", "h200", "b200"])
def test_the_curves_meet_the_tables(public_data, gpu):
    curves = load_hardware(gpu).operators
    timings = latent_timings(public_data, gpu)
    assert timings.keys() == curves.keys() & {*LATENT_OPERATORS}
    for name, rows in timings.items():
        assert median(abs(curves[name].time(work) / seconds - 1) for work, seconds in rows) < 0.08


@pytest.mark.parametrize("gpu", ["h200", "b200"])
@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize(
    "spans", [[span(8000, 1)] * 128, [span(0, 8192)]], ids=["decode", "prompt"]
)
def test_a_profile_without_latent_curves_comes_near(gpu, gpus, spans):
    stored = load_hardware(gpu)
    plain = {name: curve for name, curve in stored.operators.items() if "latent" not in name}
    without = costs(gpu=stored.model_copy(update={"operators": plain}), gpus=gpus).step(spans)
    timed = costs(gpu=gpu, gpus=gpus).step(spans)
    assert without.seconds != timed.seconds
    assert without.seconds == pytest.approx(timed.seconds, rel=0.15)


def test_the_pool_holds_latents():
    config = EngineConfig(chunk_size=2048, max_num_seqs=64)
    pool_bytes = costs().count_blocks(config) * 16 * 61 * 576 * 2
    assert pool_bytes == pytest.approx(0.9 * 149.9e9 - 671e9 / 8, rel=0.1)


def test_gemmas_layers_read_caches_of_their_own_sizes():
    model = costs(GEMMA, gpus=1, weight_dtype="bf16")
    first, window, far = (model.step([span(n, 1)]).bytes_read for n in (0, 1023, 2023))
    local, whole = 25 * 2 * 8 * 256 * 2, 5 * 2 * 2 * 512 * 2
    assert window - first == pytest.approx(1023 * (local + whole))
    assert far - window == pytest.approx(1000 * whole)
    assert first == pytest.approx(2 * 3.85e9, rel=0.01)  # with the dense MLP beside the experts


def test_no_fit_reads_deepseeks_runs_and_a_prediction_is_the_sweeps(public_data, monkeypatch):
    assert not any("DeepSeek" in run.model for run in read_runs(public_data))
    runs = [run for run in read_deepseek_runs(public_data) if run.tp == 4]
    run = min(runs, key=lambda run: run.concurrency)
    monkeypatch.setattr(deepseek, "read_deepseek_runs", lambda _: [run])
    (outcome,) = deepseek.predict_deepseek(public_data)
    swept = replays.swept(run, public_data)
    assert outcome.error.predicted_ms == pytest.approx(swept.latency_ms, rel=0.01)


def test_repeated_runs_are_found(public_data):
    assert len(deepseek.repeat_spreads(read_deepseek_runs(public_data))) == 30


def test_results_quote_the_worst_pair_of_the_papers_table():
    rows = table(ROOT / "paper/tables", "simulator_deepseek.csv")
    pairs = [float(row["value"]) for row in rows if row["key"].endswith(".plain.p50_error")]
    for case in Validation.model_validate_json(LATENT_VALIDATION.read_bytes()).cases:
        assert 100 * case.tpot.median == pytest.approx(max(pairs), abs=0.2)
