"""Ctrl-C at any line, several threads, and arguments as users write them."""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from batchline import LLM, SamplingParams
from support.generation import GREEDY, PROMPTS, generate

BOOKKEEPING = re.compile(r"batchline/(scheduling/|text/|engine\.py|llm\.py|runtime/block_tables)")
PARAMS = replace(GREEDY, max_tokens=4, logprobs=0)


def interrupted_at(line, call):
    """Raise KeyboardInterrupt at the nth line that the call runs, and return the lines run."""
    seen = 0

    def trace(frame, event, _):
        nonlocal seen
        if not BOOKKEEPING.search(frame.f_code.co_filename):
            return None
        seen += event == "line"
        if event == "line" and seen == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return seen


@pytest.mark.parametrize(
    "settings",
    [{"prefix_caching": True}, {"overlap": True}, {"policy": "static"}],
    ids=str,
)
def test_ctrl_c_anywhere_leaks_no_block_and_loses_no_token(tiny_model, settings):
    llm = LLM(tiny_model, backend="cpu", block_size=4, num_blocks=14, chunk_size=24, **settings)
    expected = [(out.token_ids, out.text) for out in llm.generate(PROMPTS[:3], PARAMS)]

    def run_steps():
        while llm.engine.has_work():
            last.update({out.request_id: out for out in llm.step()})

    def add_all():
        return [llm.add_request(prompt, PARAMS) for prompt in PROMPTS[:3]]

    last = {}
    add_all()
    lines = interrupted_at(-1, run_steps)
    for line in random.Random(0).sample(range(1, lines), 40):
        ids = add_all()
        interrupted_at(line, run_steps)
        while llm.has_unfinished_requests():
            last.update({out.request_id: out for out in llm.step()})
        assert llm.engine.scheduler.pool.num_in_use == 0, line
        for request_id, (tokens, text) in zip(ids, expected, strict=True):
            out = last.get(request_id)  # one that was being handed over may have been missed
            if out and out.finish_reason:
                assert (out.token_ids, out.text, len(out.logprobs)) == (tokens, text, 4), line

        interrupted_at(line, lambda: llm.generate(PROMPTS[:3], PARAMS))
        assert llm.engine.scheduler.pool.num_in_use == 0, line
        assert not llm.has_unfinished_requests(), line
    assert sum(out.finish_reason == "length" for out in last.values()) >= 115


def test_threads_take_turns(tiny_model):
    llm = LLM(tiny_model, backend="cpu")
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: generate(llm), range(8)))
    assert outputs == [generate(llm)] * 8


def test_numpy_and_torch_numbers_are_numbers(tiny_model):
    params = SamplingParams(
        max_tokens=np.int64(8),
        temperature=np.float32(0),
        seed=torch.tensor(3),
        ignore_eos=np.bool_(True),
        stop_token_ids=np.array([], int),
    )
    assert params == replace(GREEDY, seed=3)
    assert SamplingParams(stop_token_ids=[np.int32(4)]).stop_token_ids == (4,)
    assert generate(tiny_model, params, block_size=np.int64(4)) == generate(tiny_model)


@pytest.mark.parametrize("params", [{"max_tokens": 1}, [{"max_tokens": 1}], {}, 5, "greedy"])
def test_params_of_another_type_are_refused(tiny_model, params):
    llm = LLM(tiny_model, backend="cpu")
    with pytest.raises(ValueError, match="params must be a SamplingParams"):
        llm.generate([[1]], params)
    with pytest.raises(ValueError, match="params must be a SamplingParams"):
        llm.add_request([1], params)
    assert not llm.has_unfinished_requests()


@pytest.mark.parametrize("model", [None, "", 7])
def test_a_model_must_be_named(model):
    with pytest.raises(ValueError, match="model must be a hub id or a folder"):
        LLM(model)
