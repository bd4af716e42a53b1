import pytest
import torch

from batchline import LLM
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.kv_cache import count_blocks
from batchline.spec.loading import load_spec
from batchline.spec.memory import GIB, Memory
from support.generation import generate


def pool_gib(is_gpu, free_gib=79, **settings):
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    memory = Memory(name="here", free=free_gib * GIB, total=80 * GIB, is_gpu=is_gpu)
    blocks = count_blocks(spec, EngineConfig(**settings), torch.bfloat16, memory)
    return blocks * 2 / 1024  # a block is 2 MiB


def test_pool_sizes():
    assert pool_gib(is_gpu=False) == 1
    assert pool_gib(is_gpu=True) == pytest.approx(79 - 8 - 14.96 - 0.13, abs=0.01)  # and a step
    assert pool_gib(is_gpu=True, gpu_memory_fraction=0.5) == pytest.approx(23.91, abs=0.01)
    assert pool_gib(is_gpu=True, max_num_seqs=2, max_model_len=4096) == 1  # all that they could use


def test_a_pool_that_does_not_fit_is_refused_with_the_sizes():
    message = r"weights 14.96 GiB.* 100.00 GiB for num_blocks=51200 .* with 79.00 GiB"
    with pytest.raises(SettingError, match=message):
        pool_gib(is_gpu=True, num_blocks=51200)
    with pytest.raises(SettingError, match="does not fit"):
        pool_gib(is_gpu=False, free_gib=8)


@pytest.mark.parametrize("enabled", [False, True])
def test_profiler_ranges_are_opt_in(tiny_model, enabled):
    llm = LLM(tiny_model, backend="cpu", profiler_ranges=enabled)
    with torch.profiler.profile() as profile:
        generate(llm)
    ranges = {event.name for event in profile.events() if event.name.startswith("batchline.")}
    assert ranges == ({"batchline.plan", "batchline.run", "batchline.commit"} if enabled else set())


def test_chunking_bounds_peak_activation_memory(tiny_model):
    def peak(chunk_size):
        llm = LLM(tiny_model, backend="cpu", chunk_size=chunk_size, measure_activations=True)
        llm.add_request([1] * 1024)
        return llm.engine.step().peak_activation_bytes

    assert peak(None) / peak(128) == pytest.approx(8, rel=0.1)
