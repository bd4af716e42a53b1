import math
from dataclasses import replace

import pytest

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from support.generation import GREEDY, PROMPTS, generate


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "static", "max_num_seqs": 3},
        {"policy": "static", "chunk_size": 7, "num_blocks": 5},
        {"policy": "dynamic", "pad_batches": False},
        {"prefill_first": True, "chunk_size": 9},
        {"prefix_caching": True, "block_size": 2, "num_blocks": 30},
        {"kv_admission": "reserve", "num_blocks": 4},
        {"num_blocks": 13, "block_size": 4},
    ],
    ids=str,
)
def test_scheduling_changes_no_token_greedy_or_sampled(tiny_model, settings):
    params = [
        replace(GREEDY, max_tokens=3 + 2 * index, temperature=index % 2, seed=index)
        for index in range(10)
    ]
    expected = generate(tiny_model, params, PROMPTS * 2)
    assert generate(tiny_model, params, PROMPTS * 2, **settings) == expected


def test_a_bad_request_is_rejected_alone(tiny_model):
    llm = LLM(tiny_model, backend="cpu", num_blocks=4, max_model_len=100)
    bad = {
        "empty": "",
        "is empty": [],
        "token id 257": [1, 257],
        "token id -1": [-1],
        "context of 100": [1] * 100,
        "pool's 64": [1] * 65,
        "list of token ids": [1.5],
        "Unicode": "\ud800",
    }
    *rejected, served = llm.generate([*bad.values(), PROMPTS[0]], GREEDY)
    for cause, output in zip(bad, rejected, strict=True):
        assert output.finish_reason == "rejected"
        assert cause in output.error
    assert [served.token_ids] == generate(tiny_model, prompts=PROMPTS[:1])


def test_no_prompts_give_no_outputs(tiny_model):
    assert generate(tiny_model, prompts=[]) == []


def test_an_unknown_setting_is_refused(tiny_model):
    with pytest.raises(TypeError, match="blok_size"):
        LLM(tiny_model, blok_size=4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_size", 0),
        ("chunk_size", 1.5),
        ("policy", "fifo"),
        ("policy", "no.Such"),
        ("max_model_len", 9999),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_model, name, value):
    with pytest.raises(SettingError, match=name):
        LLM(tiny_model, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_tokens", 0), ("temperature", math.nan), ("top_p", 0), ("top_k", 0), ("stop", [""])],
)
def test_a_bad_sampling_parameter_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=name):
        SamplingParams(**{name: value})


def test_finish_reasons(tiny_model):
    llm = LLM(tiny_model, backend="cpu", max_model_len=12)
    (full,) = llm.generate(PROMPTS[:1], replace(GREEDY, max_tokens=99))
    assert (len(full.token_ids), full.finish_reason) == (7, "length")
    (stopped,) = llm.generate(PROMPTS[:1], replace(GREEDY, stop_token_ids=[full.token_ids[2]]))
    assert (stopped.token_ids, stopped.finish_reason) == (full.token_ids[:3], "stop")


def test_a_stop_string_ends_the_text_before_it(tiny_model):
    llm = LLM(tiny_model, backend="cpu")
    params = replace(GREEDY, max_tokens=60)
    text = llm.generate("hello", params)[0].text
    stop = next(text[at : at + 3] for at in range(4, len(text)) if text[at : at + 3].isascii())
    (output,) = llm.generate("hello", replace(params, stop=stop))
    assert (output.text, output.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("policy", ["continuous", "static"])
def test_driving_the_loop_by_hand(tiny_model, policy):
    llm = LLM(tiny_model, backend="cpu", policy=policy)
    kept = llm.add_request("hello", GREEDY)
    dropped = llm.add_request("other", replace(GREEDY, max_tokens=99))
    outputs = [output for _ in range(10) for output in llm.step()]
    assert llm.abort(dropped).finish_reason == "aborted"
    assert llm.abort(dropped) is None

    outputs = [output for output in outputs + llm.step() if output.request_id == kept]
    assert not llm.has_unfinished_requests()
    assert len(outputs) == (8 if policy == "continuous" else 1)
    streamed = "".join(output.new_text for output in outputs)
    assert streamed == outputs[-1].text == llm.generate("hello", GREEDY)[0].text
    assert llm.engine.scheduler.pool.num_in_use == 0
