"""The engine as it runs on a GPU, on stand-in device tensors. support/stand_in_gpu.py has rules."""

from dataclasses import replace

import pytest
import torch

from batchline import LLM, SamplingParams
from batchline.runtime.device import Download
from batchline.runtime.graphs.runner import CudaCapture
from batchline.scheduling import shared_prefixes
from support.generation import GREEDY, generate
from support.stand_in_gpu import FREE_BYTES, DeviceFault, stand_in_gpu
from support.tiny_models import ONE_KV_HEAD, random_prompts, save_tiny_model

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs the interpreter"),
    pytest.mark.filterwarnings("error:CUDA graphs are off"),
]
SMALL = {"dtype": "float32", "max_num_seqs": 2, "chunk_size": 16, "max_model_len": 64}
FEW = replace(GREEDY, max_tokens=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, **ONE_KV_HEAD)


@pytest.fixture
def gpu(model):  # after the model, since transformers must not see it
    with stand_in_gpu() as gpu:
        yield gpu


def run_on_both(model, calls, **settings):
    """Check each call's outputs against those of the CPU's. Return the GPU and its engine."""
    off = {"speculation": "none", "mixed_kernel": False}
    plain = LLM(model, backend="reference", **SMALL | settings | off)
    expected = [output for call in calls for output in plain.generate(*call)]
    with stand_in_gpu() as gpu:
        llm = LLM(model, **SMALL | settings)
        found = [output for call in calls for output in llm.generate(*call)]
    assert llm.executor.backend.on_gpu
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        for field in ("logprobs", "prompt_logprobs"):
            rows = zip(getattr(ours, field) or [], getattr(theirs, field) or [], strict=True)
            assert all(one == pytest.approx(other, abs=1e-3) for one, other in rows)
    return gpu, llm


def test_graphs_overlap_and_every_way_to_sample(model):
    sampled = SamplingParams(max_tokens=3, seed=1, ignore_eos=True)
    mixed = [replace(sampled, top_p=0.8, logprobs=2), replace(sampled, top_k=5)]
    scored = replace(FEW, max_tokens=1, logprobs=1, prompt_logprobs=1)
    calls = [(random_prompts(5, 20), mixed), (random_prompts(4), scored)]
    gpu, llm = run_on_both(model, calls, profiler_ranges=True)
    assert llm.engine.overlap
    assert gpu.replays > len(gpu.live_graphs()) > 1
    assert any("gumbel" in name for name in gpu.kernels)


def test_a_cascade_over_cached_prefixes(model, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_SHARED_KEYS", 16)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES_ON_GPU", 0)
    (prefix,) = random_prompts(16)
    calls = [([prefix], replace(FEW, max_tokens=1)), ([[*prefix, 1, 2], [*prefix, 3, 4]], FEW)]
    _, llm = run_on_both(model, calls, cascade=True, prefix_caching=True)
    assert any(shape.cascade for shape in llm.executor.graphs._replays)


def test_a_draft_model_with_trees_has_a_stream_of_its_own(model):
    speculation = {"speculation": "draft", "draft_tokens": 2, "draft_branches": 2}
    calls = [(random_prompts(5), replace(GREEDY, max_tokens=5))]
    gpu, _llm = run_on_both(model, calls, draft_model=model, **speculation)
    assert any("tree" in name for name in gpu.kernels)
    streams = [graph.stream for graph in gpu.live_graphs()]
    assert len(streams) > len(set(streams)) == 2


def test_experts_windows_and_sinks(tmp_path):
    experts = save_tiny_model(tmp_path, "gpt_oss", **ONE_KV_HEAD)
    gpu, _llm = run_on_both(experts, [(random_prompts(9), FEW)])
    assert gpu.replays > len(gpu.live_graphs())
    assert any("grouped" in name for name in gpu.kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_dtype": "int8", "speculation": "ngram", "draft_branches": 2}, {"mixed_kernel": True}],
    ids=["plain", "quantised, with trees", "one launch"],
)
def test_latent_attention_replays_graphs(tmp_path, settings):
    latent = save_tiny_model(tmp_path, "deepseek_v3", num_attention_heads=2)
    prompts = [[1, 2, 1, 3, 1, 2, 1, 3, 1], *random_prompts(55)]
    gpu, _llm = run_on_both(latent, [(prompts, FEW)], chunk_size=32, **settings)
    assert gpu.replays > len(gpu.live_graphs())
    assert {"latent_decode_kernel", "grouped_matmul_kernel"} <= gpu.kernels
    assert not {"paged_decode_kernel", "chunked_prefill_kernel"} & gpu.kernels


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_gemma_replays_graphs_of_the_fused_kernels(tmp_path, family):
    sizes = {"global_head_dim": 16, "num_hidden_layers": 4} if family == "gemma4_text" else {}
    gemma = save_tiny_model(tmp_path, family, **sizes)
    gpu, llm = run_on_both(gemma, [(random_prompts(20, 3), FEW)])
    assert llm.executor.layout.layers_that_free
    assert gpu.replays > len(gpu.live_graphs())
    assert {"rotate_and_store_kernel", "silu_and_multiply_kernel"} <= gpu.kernels


@pytest.mark.parametrize(
    "settings",
    [{"cuda_graphs": False}, {"kv_dtype": "int8", "mixed_kernel": True}],
    ids=["eager", "quantised cache and one launch"],
)
def test_other_settings(model, settings):
    plain = {name: value for name, value in settings.items() if name != "mixed_kernel"}
    prompts = random_prompts(3, 15)
    expected = generate(model, FEW, prompts, backend="reference", **SMALL | plain)
    with stand_in_gpu():
        assert generate(model, FEW, prompts, backend="auto", **SMALL | settings) == expected


def test_a_warm_up_captures_every_graph(model, gpu):
    llm = LLM(model, **SMALL | {"max_model_len": 16})
    llm.executor.warm_up()
    assert len(gpu.live_graphs()) == len(llm.executor.graphs.shapes.all()) == 3


def test_the_pool_and_a_steps_peak_come_from_the_devices_memory(model, gpu):
    llm = LLM(model, prefix_caching=True, cuda_graphs=False, gpu_memory_fraction=0.5, **SMALL)
    cache = llm.executor.model.layers[0].cache
    assert 0.45 < (cache.k.nbytes + cache.v.nbytes) / FREE_BYTES < 0.5
    llm.add_request([1], replace(FEW, max_tokens=1))
    assert llm.engine.step().peak_activation_bytes == 2


def test_a_capture_warms_up_on_its_stream_and_leaves_it_even_if_it_fails(gpu):
    default = gpu.stream
    streams = []

    def forward():
        streams.append(gpu.stream)
        if gpu.capturing:
            raise RuntimeError("capture failed")

    with pytest.raises(RuntimeError, match="capture failed"):
        CudaCapture()(forward)
    assert streams[0] is streams[1] is not default
    assert gpu.stream is default


def with_fault(model, fault):
    """Return an engine whose every forward pass also calls `fault`, in place of its layers."""
    llm = LLM(model, **SMALL)
    decoder = llm.executor.model.decoder

    def forward(tokens, positions, attends, wanted_rows):
        x = decoder.vocabulary.embed(tokens)
        fault(x)
        return x[wanted_rows]

    decoder.forward = forward
    return llm


WAITS = {
    "item": lambda x: x[0, 0].item(),
    "bool": lambda x: bool(x.any()),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "event": lambda x: torch.cuda.Event().synchronize(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "slice": lambda x: x[: x[0].argmax()],
    "repeats": lambda x: x[0].repeat_interleave(x[0].long().abs()),
    "unpinned": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "literal": lambda x: torch.tensor([1], device=x.device),
    "list index": lambda x: x[[0]],
}


@pytest.mark.parametrize("fault", WAITS.values(), ids=WAITS)
def test_a_planted_wait_fails_inside_a_capture_alone(model, gpu, fault):
    llm = with_fault(model, fault)
    with pytest.raises(DeviceFault, match="a wait inside a capture"):
        llm.generate([[1, 2]], FEW)
    llm.executor.graphs = None
    assert len(llm.generate([[1, 2]], FEW)[0].token_ids) == FEW.max_tokens


def norm_with_a_weight_on_the_host(x):
    from batchline.runtime.backends.triton_backend import TritonOperations

    TritonOperations(1024).add_and_norm(x, None, torch.ones(x.shape[1]), 1e-5)


MIXES = {
    "operation": lambda x: x + torch.ones(x.shape[1]),
    "index": lambda x: x.index_select(0, torch.arange(1)),
    "list": lambda x: torch.cat([x, torch.ones(x.shape)]),
    "numpy": lambda x: x.numpy(),
    "kernel": norm_with_a_weight_on_the_host,
}


@pytest.mark.parametrize("fault", MIXES.values(), ids=MIXES)
def test_a_planted_mix_of_devices_fails(model, gpu, fault):
    with pytest.raises(DeviceFault, match="mixed devices"):
        with_fault(model, fault).generate([[1, 2]], FEW)


def test_a_download_holds_nonsense_until_it_is_read(gpu):
    download = Download(torch.arange(3, device="cuda"))
    assert download._copy.tolist() != [0, 1, 2]
    assert download.read().tolist() == [0, 1, 2]


def test_a_replay_sees_new_tensor_values_and_no_new_python_values(gpu):
    x = torch.ones(2, device="cuda")
    scale = [2]
    replay = CudaCapture()(lambda: x * scale[0])
    x.fill_(5)
    scale[0] = 3
    assert replay().tolist() == [10, 10]
