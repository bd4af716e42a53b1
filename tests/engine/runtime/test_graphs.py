"""The path around CUDA graphs. Like a graph, the stand-in for one sees only the static buffers."""

from dataclasses import replace

import pytest
import torch

from batchline import LLM
from batchline.runtime.graphs.shapes import GraphShapes, max_graph_tokens
from batchline.spec.loading import load_spec
from batchline.spec.model import shard
from evidence.meta_device import counting, narrow_llama
from support.generation import GREEDY, PROMPTS, generate
from support.tiny_models import ONE_KV_HEAD, random_prompts, save_tiny_model

PARAMS = tuple(replace(GREEDY, max_tokens=count) for count in (2, 6, 5, 3, 4))


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("narrow"), num_hidden_layers=1, **ONE_KV_HEAD)


class RecordingCapture:
    def __init__(self):
        self.sizes = []

    def __call__(self, forward):
        self.sizes.append(len(forward()))
        return forward


def with_graphs(model, capture, backend="cpu", **settings):
    settings |= {"dtype": "float32", "max_num_seqs": 6, "max_model_len": 128, "cuda_graphs": False}
    llm = LLM(model, backend=backend, **settings)
    llm.executor.use_graphs(capture)
    return llm


def test_buckets_give_eagers_tokens(tiny_model):
    capture = RecordingCapture()
    llm = with_graphs(tiny_model, capture)
    assert generate(llm, PARAMS) == generate(tiny_model, PARAMS)
    assert capture.sizes == [6, 4, 2, 1]
    assert llm.executor.graphs.enabled


@pytest.mark.parametrize("mixed_kernel", [False, True])
def test_on_triton_every_step_replays_a_graph(narrow_model, mixed_kernel):
    replays = []

    def capture(forward):
        def replay():
            replays.append(forward)
            return forward()

        return replay

    llm = with_graphs(narrow_model, capture, "triton", chunk_size=20, mixed_kernel=mixed_kernel)
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        llm.add_request(prompt, params)
    steps = []
    while llm.has_unfinished_requests():
        steps.append(llm.step())
    finished = {out.request_id: out.token_ids for step in steps for out in step}
    assert [finished[index] for index in range(5)] == generate(narrow_model, PARAMS)
    assert len(replays) == len(steps) > len(set(replays))
    assert llm.executor.graphs.enabled


@pytest.mark.parametrize("num_blocks", [4, 64])
def test_warm_up_captures_every_bucket_and_harms_no_result(tiny_model, num_blocks):
    capture = RecordingCapture()
    llm = with_graphs(tiny_model, capture, num_blocks=num_blocks)
    llm.executor.warm_up()
    assert capture.sizes == [6, 4, 2, 1]
    assert generate(llm, PARAMS) == generate(tiny_model, PARAMS)


def with_narrow_graphs(model):
    """Return an engine, and the (rows, table width) of each graph as captured and as replayed."""
    llm = LLM(
        model, backend="cpu", dtype="float32", max_num_seqs=2, max_model_len=112, cuda_graphs=False
    )
    eager = llm.executor.model.forward
    seen, captured, replayed = [], [], []

    def forward(batch):
        if batch.decodes is not None:
            seen.append(tuple(batch.decodes.block_table.shape))
        return eager(batch)

    def capture(run):
        def replay():
            out = run()
            replayed.append(seen[-1])
            return out

        run()
        captured.append(seen[-1])
        return replay

    llm.executor.model.forward = forward
    llm.executor.backend.max_width_split_batch = lambda spec: 1
    llm.executor.use_graphs(capture)
    return llm, captured, replayed


@pytest.mark.parametrize(
    ("prompt_lengths", "shapes"),
    [
        ((15,), [(1, 1), (1, 2), (1, 2)]),
        ((31,), [(1, 2), (1, 4), (1, 4)]),
        ((70,), [(1, 7)] * 3),
        ((5, 15), [(2, 7)] * 3),
    ],
)
def test_a_batch_that_flash_splits_replays_the_narrowest_table(tiny_model, prompt_lengths, shapes):
    llm, _, replayed = with_narrow_graphs(tiny_model)
    params = replace(GREEDY, max_tokens=4)
    prompts = random_prompts(*prompt_lengths)
    assert generate(llm, params, prompts) == generate(tiny_model, params, prompts)
    assert replayed == shapes


def test_warm_up_captures_every_table_width(tiny_model):
    llm, captured, _ = with_narrow_graphs(tiny_model)
    llm.executor.warm_up()
    assert sorted(captured) == [(1, 1), (1, 2), (1, 4), (1, 7), (2, 7)]


def graph_tokens(model, ranks=1, element_bytes=2, max_seq_len=8192):
    spec = shard(load_spec(model, prefer_built_in=True), ranks)
    return max_graph_tokens(spec, element_bytes, max_seq_len)


def test_the_less_that_a_rank_computes_a_token_the_larger_its_graphs():
    sizes = [graph_tokens("meta-llama/Llama-3.1-8B", ranks) for ranks in (1, 2, 4)]
    assert 1024 <= sizes[0] < sizes[1] < sizes[2]
    assert graph_tokens("meta-llama/Llama-3.1-70B") == 1024


def test_the_largest_graph_is_bounded_by_buckets_memory_and_the_context(tiny_model):
    assert graph_tokens(tiny_model) == 8192
    assert graph_tokens(tiny_model, max_seq_len=128) == 16 * 128
    # A token's activations are 57,344 elements, so 512 MiB holds 4,681 tokens, or 2,340.
    assert graph_tokens("Qwen/Qwen3-30B-A3B") == 4096
    assert graph_tokens("Qwen/Qwen3-30B-A3B", element_bytes=4) == 2048
    shapes = GraphShapes(max_seqs=1, max_mixed_tokens=10**6, table_width=1)
    assert sum(shape.prefills for shape in shapes.all()) == 27


@pytest.mark.parametrize("max_model_len", [512, 4096])
def test_warm_up_reaches_the_large_graphs_with_and_without_a_cascade(max_model_len):
    settings = {"chunk_size": None, "max_num_seqs": 32, "cascade": True}
    executor = narrow_llama(1, "meta", num_blocks=1024, max_model_len=max_model_len, **settings)
    graphs = executor.use_graphs(lambda forward: forward)
    fitted = []

    def note_the_graph(batch):
        fitted.append(graphs.shapes.fit(batch))
        return executor.model.forward(batch)

    graphs.forward = note_the_graph
    with counting():
        executor.warm_up()
    assert fitted == graphs.shapes.all()
    assert fitted[0].tokens == 8192


@pytest.mark.parametrize(
    "capture",
    [lambda forward: lambda: -forward(), lambda _: torch.ones(2) @ torch.ones(3)],
    ids=["mismatch", "error"],
)
def test_a_bad_graph_warns_and_falls_back(tiny_model, capture):
    with pytest.warns(UserWarning, match="CUDA graphs are off"):
        tokens = generate(with_graphs(tiny_model, capture), PARAMS)
    assert tokens == generate(tiny_model, PARAMS)
