from dataclasses import replace

import numpy as np
import pytest

from batchline.config import EngineConfig
from batchline.scheduling.plan import synthetic_span as span
from batchline.spec.loading import load_spec
from batchline_lab.simulation.cost_model import CostModel
from batchline_lab.simulation.hardware import BUILT_IN_GPUS, Overhead, load_hardware
from batchline_lab.simulation.operators import experts_reached

QWEN = load_spec("Qwen/Qwen3-30B-A3B", prefer_built_in=True)
GPT_OSS = load_spec("openai/gpt-oss-20b", prefer_built_in=True)


def costs(spec, gpu="h100", **options):
    return CostModel(spec, load_hardware(gpu), Overhead(), **options)


@pytest.mark.parametrize("spread", [0, 0.5, 1.5])
@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_the_experts_reached_are_those_of_random_routing(tokens, spread):
    random = np.random.default_rng(0)
    shares = np.full((500, 128), 8 / 128)
    if spread:
        shares = random.beta(1 / spread**2, 15 / spread**2, size=shares.shape)
    reached = (random.binomial(tokens, shares) > 0).sum(axis=1).mean()
    assert experts_reached(tokens, 128, 8, spread) == pytest.approx(reached, rel=0.04)


def test_one_token_reaches_its_own_experts_and_a_dense_router_all():
    assert experts_reached(1, experts=128, active=8, spread=1.5) == pytest.approx(8)
    assert experts_reached(3, experts=4, active=4, spread=1.5) == 4


@pytest.mark.parametrize("gpu", BUILT_IN_GPUS)
def test_a_lone_token_reads_its_own_experts_and_a_long_prompt_all(gpu):
    model = costs(QWEN, gpu)
    decode = model.step([span(0, 1)])
    prompt = model.step([span(0, 4096)])
    # The model card counts 3.3 B active parameters of 30.5 B. 0.3 B of each are the embedding's.
    assert decode.bytes_read == pytest.approx(2 * 3.03e9, rel=0.01)
    assert decode.useful_flops == pytest.approx(2 * 3.04e9, rel=0.01)
    assert prompt.bytes_read == pytest.approx(2 * 30.2e9, rel=0.01)
    assert 0.2 < decode.bytes_read / decode.seconds / model.hardware.peak_bandwidth < 1
    assert 0.2 < prompt.useful_flops / prompt.seconds / model.peak_flops < 1


def test_fp8_leaves_a_quantised_checkpoint_as_it_is_stored():
    blocks = replace(QWEN, quantisation="fp8", scale_block=(128, 128))
    assert costs(QWEN, weight_dtype="fp8").weights.name == "fp8"
    assert costs(blocks, weight_dtype="fp8").weights.name == "fp8_block"
    assert costs(blocks).step([span(0, 9)]) == costs(QWEN).step([span(0, 9)])

    config = EngineConfig(max_model_len=4096)
    packed = costs(GPT_OSS, weight_dtype="fp8").count_blocks(config)
    unpacked = costs(GPT_OSS).count_blocks(config)
    saved_bytes = 24 * 32 * 3 * 2880**2 * (2 - 4.25 / 8)
    block_bytes = 16 * GPT_OSS.kv_bytes_per_token(2)
    assert packed - unpacked == pytest.approx(saved_bytes / block_bytes, abs=1)


def test_only_the_layers_without_a_window_read_a_long_context():
    near, far = (costs(GPT_OSS).step([span(context, 1)]) for context in (1000, 101_000))
    assert far.bytes_read - near.bytes_read == pytest.approx(12 * 100_000 * 2 * 8 * 64 * 2)
