"""`echo`, `logprobs` and batches of prompts, as lm-evaluation-harness sends them."""

import json

import pytest

from support.servers import ENDLESS, serving
from support.tiny_models import oracle, prompt_oracle, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
HARNESS = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    settings = {"chunk_size": 16, "block_size": 4, "prefix_caching": True, "overlap": True}
    with serving(tiny_model, max_num_seqs=4, max_queue=0, **settings) as running:
        yield running


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_batch_of_token_ids_scores_as_in_transformers(server, tiny_model, max_tokens):
    context, other = random_prompts(30, 1)
    ((greedy, _),) = oracle(tiny_model, [context], 3)
    prompts = [context + greedy, [*context, 200, 256, 7], other]
    reply = server.complete(prompts, **HARNESS | {"max_tokens": max_tokens})
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (67, 3 * max_tokens)
    tables = prompt_oracle(tiny_model, prompts)
    for prompt, choice, table in zip(prompts, reply.choices, tables, strict=True):
        found = choice.logprobs
        tokens = [*prompt, table[-1].argmax().item()][1 : len(prompt) + max_tokens]
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert len(found.tokens) == len(found.text_offset) == len(prompt) + max_tokens
        expected = [table[place, token].item() for place, token in enumerate(tokens)]
        assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        pairs = zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
        is_greedy = [own == max(top.values()) for own, top in pairs]
        assert is_greedy == [table[place].argmax() == token for place, token in enumerate(tokens)]


def test_text_is_echoed_with_each_tokens_offset(server):
    (choice,) = server.complete("a é<eos>b", **HARNESS | {"max_tokens": 0}).choices
    assert (choice.text, choice.finish_reason) == ("a é<eos>b", "length")
    assert choice.logprobs.text_offset == [0, 1, 2, 2, 3, 8]
    assert choice.logprobs.tokens == ["a", " ", "token_id:127", "token_id:102", "<eos>", "b"]


def test_echo_and_logprobs_each_work_alone(server):
    options = ENDLESS | {"max_tokens": 5}
    plain = server.complete("hi", **options).choices[0]
    echoed = server.complete("hi", echo=True, **options).choices[0]
    scored = server.complete("hi", logprobs=0, **options).choices[0]
    assert (echoed.text, echoed.logprobs) == ("hi" + plain.text, None)
    assert scored.text == plain.text
    assert [len(top) for top in scored.logprobs.top_logprobs] == [1] * 5


def test_a_streamed_batch_adds_up_to_the_whole(server):
    options = HARNESS | ENDLESS | {"max_tokens": 9}
    whole = server.complete(["one", "and two"], **options)
    *chunks, last = server.complete(
        ["one", "and two"], stream=True, stream_options={"include_usage": True}, **options
    )
    assert last.usage == whole.usage
    for choice in whole.choices:
        parts = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        for name in ("tokens", "text_offset"):
            joined = [item for part in parts for item in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_a_batch_is_queued_whole_or_not_at_all_and_a_disconnect_aborts_all_of_it(server):
    with server.complete(["a", "b"], stream=True, **ENDLESS):
        status, text = server.fetch("/v1/completions", {"prompt": ["a", "b", "c"]})
        assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
    server.wait_for('requests_finished_total{reason="aborted"}', 2)
    assert server.metric("kv_blocks_in_use") == 0
