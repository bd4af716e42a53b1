"""The path around CUDA graphs. Like a graph, the stand-in for one sees only the static buffers."""

from dataclasses import replace

import pytest
import torch

from batchline import LLM
from batchline.runtime.decode_graphs import DecodeGraphs
from support.generation import GREEDY, generate

PARAMS = tuple(replace(GREEDY, max_tokens=count) for count in (2, 6, 5, 3, 4))


class RecordingCapture:
    def __init__(self):
        self.sizes = []

    def __call__(self, forward):
        self.sizes.append(len(forward()))
        return forward


def with_graphs(model, capture, backend="cpu"):
    llm = LLM(model, backend=backend, dtype="float32", max_num_seqs=6, cuda_graphs=False)
    llm.executor.graphs = DecodeGraphs(
        forward=llm.executor.model.forward,
        device=llm.executor.backend.device,
        max_batch=6,
        table_width=8,
        capture=capture,
    )
    return llm


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_buckets_give_eagers_tokens(tiny_model, backend):
    capture = RecordingCapture()
    llm = with_graphs(tiny_model, capture, backend)
    assert generate(llm, PARAMS) == generate(tiny_model, PARAMS)
    assert capture.sizes == [6, 4, 2, 1]
    assert llm.executor.graphs.enabled


def test_warm_up_captures_every_bucket_and_harms_no_result(tiny_model):
    capture = RecordingCapture()
    llm = with_graphs(tiny_model, capture)
    llm.executor.warm_up()
    assert capture.sizes == [1, 2, 4, 6]
    assert generate(llm, PARAMS) == generate(tiny_model, PARAMS)


@pytest.mark.parametrize(
    "capture",
    [lambda forward: lambda: -forward(), lambda _: torch.ones(2) @ torch.ones(3)],
    ids=["mismatch", "error"],
)
def test_a_bad_graph_warns_and_falls_back(tiny_model, capture):
    with pytest.warns(UserWarning, match="CUDA graphs are off"):
        tokens = generate(with_graphs(tiny_model, capture), PARAMS)
    assert tokens == generate(tiny_model, PARAMS)
