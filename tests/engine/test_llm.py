import math
from dataclasses import replace
from itertools import count

import pytest

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.executor import SubmittedStep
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
    [("max_tokens", 0), ("temperature", math.nan), ("top_p", -1), ("top_k", 0), ("stop", [""])],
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


def interrupt_waiting(monkeypatch, calls_before):
    """Ctrl-C strikes once, while the engine waits for a step."""
    result = SubmittedStep.result
    calls = count()

    def interrupted(step):
        if next(calls) == calls_before:
            raise KeyboardInterrupt
        return result(step)

    monkeypatch.setattr(SubmittedStep, "result", interrupted)


@pytest.mark.parametrize(
    "settings",
    [{"prefix_caching": True}, {"prefill_first": True}, {"policy": "static"}],
    ids=str,
)
def test_overlap_changes_no_token_through_stops_aborts_and_preemption(tiny_model, settings):
    params = [
        replace(GREEDY, max_tokens=14 + index, temperature=index % 2, seed=index, logprobs=1)
        for index in range(10)
    ]
    whole = generate(tiny_model, params, PROMPTS * 2)
    for index in (1, 2, 5):
        params[index] = replace(params[index], stop_token_ids=[whole[index][2 * index]])
    llm = LLM(
        tiny_model,
        backend="cpu",
        overlap=True,
        block_size=4,
        num_blocks=18,
        chunk_size=16,
        **settings,
    )
    plain = LLM(tiny_model, backend="cpu").generate(PROMPTS * 2, params)

    ids = [llm.add_request(*pair) for pair in zip(PROMPTS * 2, params, strict=True)]
    requests = [state.request for state in llm._open.values()]
    last = {output.request_id: output for _ in range(5) for output in llm.step()}
    aborted = llm.abort(ids[0])
    while llm.has_unfinished_requests():
        last |= {output.request_id: output for output in llm.step()}

    assert aborted.token_ids == whole[0][: len(aborted.token_ids)] != []
    for output in plain[1:]:
        ours = last[output.request_id]
        assert (ours.token_ids, ours.text) == (output.token_ids, output.text)
        assert ours.finish_reason == output.finish_reason
        assert ours.logprobs == [pytest.approx(each, abs=1e-3) for each in output.logprobs]
    assert [output.finish_reason for output in plain].count("stop") == 3
    assert any(request.preemptions for request in requests)
    assert not llm.engine.has_work()


def test_no_step_stays_in_flight_after_the_last_stop_or_abort(tiny_model):
    llm = LLM(tiny_model, backend="cpu", overlap=True)
    (tokens,) = generate(llm, prompts=PROMPTS[:1])
    stopping = replace(GREEDY, stop_token_ids=tokens[:1])
    assert generate(llm, stopping, PROMPTS[:1]) == [tokens[:1]]
    assert not llm.engine.has_work()

    request_id = llm.add_request(PROMPTS[0], GREEDY)
    llm.step()
    assert llm.abort(request_id).token_ids == tokens[:1]
    assert not llm.engine.has_work()
    assert llm.engine.scheduler.pool.num_in_use == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_loses_no_token_and_no_rejection(tiny_model, overlap, monkeypatch):
    llm = LLM(tiny_model, backend="cpu", overlap=overlap)
    expected = generate(llm)
    interrupt_waiting(monkeypatch, calls_before=3)
    with pytest.raises(KeyboardInterrupt):
        generate(llm)
    assert not (llm.has_unfinished_requests() or llm.engine.has_work())

    interrupt_waiting(monkeypatch, calls_before=1)
    kept = llm.add_request(PROMPTS[0], GREEDY)
    llm.step()
    rejected = llm.add_request([])
    with pytest.raises(KeyboardInterrupt):
        llm.step()
    last = {output.request_id: output for _ in range(7) for output in llm.step()}
    assert (last[kept].token_ids, last[rejected].finish_reason) == (expected[0], "rejected")


def test_overlap_is_on_by_default_on_a_gpu_only(tiny_model):
    assert not LLM(tiny_model, backend="cpu").engine.overlap
    assert EngineConfig().overlaps(on_gpu=True)
    assert not EngineConfig(overlap=False).overlaps(on_gpu=True)
    with pytest.raises(SettingError, match="overlap must be true, false or null; got 'no'"):
        EngineConfig(overlap="no")
