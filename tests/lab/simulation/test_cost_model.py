from dataclasses import replace

import pytest

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.scheduling.plan import synthetic_span as span
from batchline.spec.loading import load_spec
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import BUILT_IN_GPUS, Overhead, load_hardware


def costs(model="meta-llama/Llama-3.1-8B", gpu="h100", overhead=(0, 0), **options):
    spec = load_spec(model, prefer_built_in=True) if isinstance(model, str) else model
    return CostModel(spec, load_hardware(gpu), Overhead(*overhead), **options)


def seconds(spans, **options):
    return costs(**options).step(spans).seconds


def pool_tokens(**options):
    return 16 * costs(**options).count_blocks(EngineConfig(chunk_size=2048, max_num_seqs=256))


@pytest.mark.parametrize("gpu", BUILT_IN_GPUS)
def test_a_lone_decode_is_near_the_bandwidth_limit_and_a_long_prompt_near_the_flop_limit(gpu):
    model = costs(gpu=gpu)
    decode = model.step([span(100, 1)])
    prompt = model.step([span(0, 4096)])
    assert decode.bytes_read == pytest.approx(15.02e9, rel=0.002)  # every weight but the embedding
    flops = 2 * 6.98e9 * 4096 + 2 * 4096**2 * 4096 * 32
    assert prompt.useful_flops == pytest.approx(flops, rel=0.002)
    min_share = 0.5 if gpu == "b200" else 0.6  # its kernels' fixed costs weigh more
    assert min_share < decode.bytes_read / decode.seconds / model.hardware.peak_bandwidth < 1
    assert 0.6 < prompt.useful_flops / prompt.seconds / model.peak_flops < 1


def test_time_follows_the_batchs_composition():
    batch = [span(4000, 1)] * 64
    base = seconds(batch)
    assert seconds([span(100, 1)] * 64) < 0.5 * base
    assert 0.5 * base < seconds(batch, kv_dtype="fp8") < base
    assert seconds(batch, weight_dtype="fp8") < base
    assert base / 4 < seconds(batch, tensor_parallel=4) < base / 2
    assert seconds(batch, overhead=(1e-3, 1e-5)) == pytest.approx(base + 1e-3 + 64e-5)
    assert seconds([span(0, 512)._replace(sample_at=None)]) < seconds([span(0, 512)])
    assert seconds([span(0, 512)]) < seconds([span(8000, 512)])


def test_a_window_caps_attention():
    mistral = costs("mistralai/Mistral-7B-v0.1")
    near = mistral.step([span(5000, 1), span(5000, 64)])
    assert mistral.step([span(30000, 1), span(30000, 64)]) == near


def test_each_layer_is_priced_by_its_own_spec():
    windowed = load_spec("mistralai/Mistral-7B-v0.1", prefer_built_in=True)
    local = windowed.layers[0]
    full = replace(local, attention=replace(local.attention, window=None))
    spans = [span(30000, 1), span(30000, 64)]
    all_local = costs(windowed).step(spans)
    all_full = costs(replace(windowed, layers=(full,) * 32)).step(spans)
    mixed = costs(replace(windowed, layers=(local, local, local, full) * 8)).step(spans)
    assert all_full.seconds > 1.1 * all_local.seconds
    expected = [0.75 * a + 0.25 * b for a, b in zip(all_local, all_full, strict=True)]
    assert mixed == pytest.approx(expected)


def test_tokens_that_are_not_useful_still_take_time():
    useful = span(0, 100)._replace(sample_at=None)
    whole = costs().step([useful])
    quarter = costs().step([useful._replace(useful=25)])
    assert quarter.seconds == whole.seconds
    assert quarter.useful_flops == pytest.approx(whole.useful_flops / 4)


def test_kv_capacity():
    vllm_on_an_rtx4090 = 41_408
    assert pool_tokens(gpu="rtx4090") == pytest.approx(vllm_on_an_rtx4090, rel=0.1)
    assert pool_tokens(kv_dtype="fp8") / pool_tokens() == pytest.approx(256 / 132, rel=0.001)


def test_a_model_that_does_not_fit_is_refused_with_the_sizes():
    message = r"not fit .*hardware=h100 at tensor_parallel=1: weights 131.41 GiB.* with 70.27 GiB"
    with pytest.raises(SettingError, match=message):
        pool_tokens(model="meta-llama/Llama-3.1-70B")


@pytest.mark.parametrize(("gpu", "gpus"), [("h100", 3), ("rtx4090", 2)])
def test_a_group_that_cannot_be_priced_is_refused(gpu, gpus):
    with pytest.raises(SettingError, match="tensor_parallel"):
        costs(gpu=gpu, tensor_parallel=gpus)


def with_overhead(spans, tensor_parallel=1, **overhead):
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    gpu = load_hardware("h100")
    return CostModel(spec, gpu, Overhead(**overhead), tensor_parallel=tensor_parallel).step(spans)


def test_each_overhead_falls_on_the_host_or_on_the_device():
    spans = [span(100, 1), span(100, 1), span(0, 8)._replace(sample_at=None)]
    bare_s = seconds(spans, tensor_parallel=4)
    host = with_overhead(spans, tensor_parallel=4, per_layer=1)
    assert (host.seconds - bare_s, host.host_seconds) == pytest.approx((32, 32))
    device = with_overhead(spans, 4, per_sample=1000, per_exchange=1, per_expert_layer=5)
    assert (device.seconds - bare_s, device.host_seconds) == pytest.approx((2000 + 64 * 2, 0))


def test_launching_bounds_only_a_step_that_no_graph_holds():
    assert with_overhead([span(0, 513)], per_launch=1).seconds == 32 * 16
    for spans in ([span(0, 512)], [span(9, 1)] * 600):
        assert with_overhead(spans, per_launch=1).seconds == seconds(spans)


def test_block_size_costs_time_only_on_the_gpu_where_it_was_swept():
    batch = [span(1535, 1)] * 64
    on_a100 = [seconds(batch, gpu="a100", block_size=size) for size in (8, 16, 128)]
    assert on_a100[0] > 1.1 * on_a100[1]
    assert 0.9 * on_a100[1] < on_a100[2] < on_a100[1]
    assert seconds(batch, block_size=8) == seconds(batch, block_size=128)
