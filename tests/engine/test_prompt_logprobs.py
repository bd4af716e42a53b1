"""Prompt log-probabilities equal transformers', however the prompt is scheduled."""

from dataclasses import replace

import pytest

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.scheduling.scheduler import PendingPlan
from support.tiny_models import prompt_oracle, random_prompts

PLAIN = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
PROMPTS = random_prompts(37, 1, 20, 2, 41, 16)
ALTERNATIVES = (2, 1, None, 0, 1, 0)
PARAMS = [replace(PLAIN, prompt_logprobs=count) for count in ALTERNATIVES]
TIGHT = {"num_blocks": 16, "chunk_size": 8, "max_num_seqs": 6}


@pytest.fixture(scope="module")
def expected(tiny_model):
    return prompt_oracle(tiny_model, PROMPTS)


def load(model, **settings):
    return LLM(model, backend="cpu", block_size=4, **settings)


def check(output, table, count):
    if count is None:
        assert output.prompt_logprobs is None
        return
    first, *rest = output.prompt_logprobs
    assert first is None
    for token, found, row in zip(output.prompt_token_ids[1:], rest, table[:-1], strict=True):
        wanted = [token, *row.topk(count).indices.tolist()]
        assert list(found) == list(dict.fromkeys(wanted))
        assert found == pytest.approx({each: row[each].item() for each in wanted}, abs=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_size": None},
        {"chunk_size": 1},
        {"chunk_size": 7, "prefix_caching": True},
        {"chunk_size": 16, "policy": "static"},  # with filler
        TIGHT,
        TIGHT | {"prefix_caching": True},
    ],
    ids=str,
)
def test_they_equal_transformers_and_change_no_token(tiny_model, expected, settings, overlap):
    llm = load(tiny_model, overlap=overlap, **settings)
    plain = llm.generate(PROMPTS, PLAIN)  # fills the prefix cache
    outputs = llm.generate(PROMPTS, PARAMS)
    assert [each.token_ids for each in outputs] == [each.token_ids for each in plain]
    for case in zip(outputs, expected, ALTERNATIVES, strict=True):
        check(*case)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize(("steps", "scored"), [(2, 14), (7, 36)])
def test_a_preemption_in_or_after_the_prompt(
    tiny_model, expected, steps, scored, prefix_caching, overlap
):
    llm = load(tiny_model, chunk_size=7, prefix_caching=prefix_caching, overlap=overlap)
    llm.generate(PROMPTS[:1], PLAIN)
    llm.add_request(PROMPTS[0], PARAMS[0])
    for _ in range(steps):
        llm.step()
    scheduler = llm.engine.scheduler
    (request,) = scheduler.running
    assert len(request.prompt_logprobs) == scored
    scheduler._preempt(PendingPlan(now=0, budget=0, ending=set()), request)
    while llm.has_unfinished_requests():
        outputs = llm.step()
    check(outputs[0], expected[0], 2)
    assert request.cached_tokens == (scored // 4 * 4 if prefix_caching else 0)


def test_a_scoring_step_runs_outside_the_graphs(tiny_model, expected):
    llm = load(tiny_model, chunk_size=1, max_num_seqs=2, max_model_len=128)
    graphs = llm.executor.use_graphs(lambda forward: forward)
    check(llm.generate(PROMPTS[:1], PARAMS[0])[0], expected[0], 2)
    assert graphs.enabled


def test_logits_come_in_bounded_pieces(tiny_model):
    llm = load(tiny_model, chunk_size=None, max_num_seqs=2)
    decoder = llm.executor.model.decoder
    head = decoder.head
    rows = []
    decoder.head = lambda hidden: rows.append(len(hidden)) or head(hidden)
    llm.generate(PROMPTS[:1], replace(PARAMS[0], max_tokens=1))
    assert rows == [8, 8, 8, 8, 4, 1]


@pytest.mark.parametrize("count", [-1, 21, True, 1.5])
def test_a_bad_count_is_refused(count):
    with pytest.raises(SettingError, match="prompt_logprobs"):
        SamplingParams(prompt_logprobs=count)
