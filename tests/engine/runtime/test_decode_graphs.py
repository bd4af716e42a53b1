"""The path around CUDA graphs. Like a graph, the stand-in for one sees only the static buffers."""

from dataclasses import replace

import pytest
import torch

from batchline import LLM
from batchline.runtime.decode_graphs import DecodeGraphs
from batchline.runtime.flash_attention import largest_split_batch
from support.generation import GREEDY, generate
from support.tiny_models import random_prompts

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


def with_narrow_graphs(model):
    """Also returns the (rows, table width) of each graph, as captured and as replayed."""
    llm = LLM(model, backend="cpu", dtype="float32", block_size=16, cuda_graphs=False)
    seen, captured, replayed = [], [], []

    def forward(batch):
        if batch.decodes is not None:
            seen.append(tuple(batch.decodes.block_table.shape))
        return llm.executor.model.forward(batch)

    def capture(run):
        def replay():
            out = run()
            replayed.append(seen[-1])
            return out

        run()
        captured.append(seen[-1])
        return replay

    llm.executor.graphs = DecodeGraphs(
        forward=forward,
        device=llm.executor.backend.device,
        max_batch=2,
        table_width=7,
        capture=capture,
        narrow_up_to=1,
    )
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


@pytest.mark.parametrize(("kv_heads", "sms", "most"), [(8, 132, 26), (8, 80, 15), (32, 16, 0)])
def test_flash_splits_until_four_fifths_of_its_programs_are_taken(kv_heads, sms, most):
    assert largest_split_batch(kv_heads, sms) == most


@pytest.mark.parametrize(
    "capture",
    [lambda forward: lambda: -forward(), lambda _: torch.ones(2) @ torch.ones(3)],
    ids=["mismatch", "error"],
)
def test_a_bad_graph_warns_and_falls_back(tiny_model, capture):
    with pytest.warns(UserWarning, match="CUDA graphs are off"):
        tokens = generate(with_graphs(tiny_model, capture), PARAMS)
    assert tokens == generate(tiny_model, PARAMS)
