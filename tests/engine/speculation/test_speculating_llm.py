"""Speculation on real models: the tokens are the same with it and without it."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.runtime.executor import warm_up
from support.generation import GREEDY, PROMPTS, generate
from support.ranks import capture_nothing
from support.tiny_models import ONE_KV_HEAD, rewrite_config, rewrite_tensors, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*reference")
LONG = replace(GREEDY, max_tokens=24)
MIXED = [
    replace(LONG, logprobs=2),
    replace(LONG, temperature=0.7, seed=1, prompt_logprobs=1),
    replace(LONG, temperature=0.8, top_k=3),  # by the engine's seed
    replace(LONG, temperature=1.0, top_p=0.6, seed=2, logprobs=0),
    replace(LONG, max_tokens=7),
]
TIGHT = {"backend": "cpu", "block_size": 4, "num_blocks": 22, "chunk_size": 32}


def with_noise(folder, copy, family="llama", **sizes):
    """Save a draft model that is often right."""
    save_tiny_model(copy, family, **sizes)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: tensor + 0.012 * torch.randn(tensor.shape, generator=generator)
        for name, tensor in load_file(f"{folder}/model.safetensors").items()
    }
    save_file(tensors, copy / "model.safetensors")
    return copy


@pytest.fixture(scope="module")
def draft(tiny_model, tmp_path_factory):
    return with_noise(tiny_model, tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="module")
def few_words(tmp_path_factory):
    """A model and its draft, whose vocabulary is so small that n-grams come again."""
    sizes = {"vocab_size": 5, "eos_token_id": None}
    model = save_tiny_model(tmp_path_factory.mktemp("few"), **sizes)
    return model, with_noise(model, tmp_path_factory.mktemp("few_draft"), **sizes)


def watch_steps(llm):
    steps = []
    step = llm.engine.step
    llm.engine.step = lambda *more: steps.append(step(*more)) or steps[-1]
    return steps


def total(steps, count):
    return sum(getattr(step.drafts, count) for step in steps)


@pytest.mark.parametrize("branches", [1, 3])
@pytest.mark.parametrize("kind", ["ngram", "draft"])
def test_outputs_are_the_same_greedy_or_seeded_through_preemption(few_words, kind, branches):
    model, draft = few_words
    plain = LLM(model, backend="cpu")
    prompts = [[token % 5 for token in prompt] for prompt in PROMPTS]
    speculation = {"speculation": kind, "draft_model": draft, "draft_branches": branches}
    llm = LLM(model, prefix_caching=True, **speculation, **TIGHT)
    steps = watch_steps(llm)
    for _ in range(2):  # the second time, from the prefix cache
        outputs = zip(llm.generate(prompts, MIXED), plain.generate(prompts, MIXED), strict=True)
        for ours, theirs in outputs:
            assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
            for field in ("logprobs", "prompt_logprobs"):
                expected = [
                    each and pytest.approx(each, abs=1e-4) for each in getattr(theirs, field) or []
                ]
                assert (getattr(ours, field) or []) == expected
    assert sum(step.plan.load.preemptions for step in steps) > 0
    assert total(steps, "drafted") > total(steps, "accepted") > 20
    assert total(steps, "misplaced") > 0 or (kind, branches) == ("ngram", 1)


def test_a_model_drafts_perfectly_for_itself_at_any_temperature(tiny_model):
    llm = LLM(tiny_model, backend="cpu", speculation="draft", draft_model=tiny_model)
    steps = watch_steps(llm)
    generate(llm, replace(LONG, max_tokens=21, temperature=1.5), PROMPTS[:2])
    assert (len(steps), total(steps, "rejections")) == (5, 0)


def test_a_stop_inside_an_accepted_run_ends_the_output_there(tiny_model):
    llm = LLM(tiny_model, backend="cpu", speculation="draft", draft_model=tiny_model)
    plain = LLM(tiny_model, backend="cpu")
    (whole,) = plain.generate(PROMPTS[:1], LONG)
    stops = [{"stop_token_ids": [token]} for token in whole.token_ids[:6]]
    stops += [{"stop": letter} for letter in whole.text[:9] if letter.isascii()]
    for stop in stops:
        params = replace(LONG, logprobs=0, **stop)
        (ours,), (theirs,) = llm.generate(PROMPTS[:1], params), plain.generate(PROMPTS[:1], params)
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert (ours.finish_reason, len(ours.logprobs)) == ("stop", len(ours.token_ids))


@pytest.mark.parametrize("graphs", [False, True])
def test_trees_on_triton(tmp_path, graphs):
    model = save_tiny_model(tmp_path / "model", **ONE_KV_HEAD)
    draft = with_noise(model, tmp_path / "draft", **ONE_KV_HEAD)
    speculation = {"speculation": "draft", "draft_model": draft, "draft_tokens": 2}
    settings = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "chunk_size": 16}
    llm = LLM(model, backend="triton", draft_branches=2, **speculation, **settings)
    # The interpreter is slow, and the draft's kernels are not what is tested.
    llm.engine.drafter = LLM(
        model, backend="cpu", draft_branches=2, **speculation, **settings
    ).engine.drafter
    replays = []
    if graphs:
        llm.executor.use_graphs(lambda forward: lambda: replays.append(1) or forward())
    steps = watch_steps(llm)
    params = replace(GREEDY, max_tokens=5)
    prompts = [PROMPTS[0], PROMPTS[2]]
    assert generate(llm, params, prompts) == generate(model, params, prompts)
    assert total(steps, "accepted") > 0
    assert len(replays) == (len(steps) if graphs else 0)
    assert not graphs or llm.executor.graphs.enabled


def test_trees_on_a_model_with_windows_and_sinks_after_a_warm_up(tmp_path):
    folder = save_tiny_model(tmp_path / "target", "gpt_oss")
    draft = with_noise(folder, tmp_path / "draft", "gpt_oss")
    expected = generate(folder, LONG)
    for kind in ("ngram", "draft"):
        llm = LLM(folder, speculation=kind, draft_model=draft, draft_branches=2, **TIGHT)
        llm.executor.use_graphs(capture_nothing)
        warm_up(llm.executor, llm.engine.drafter)
        assert generate(llm, LONG) == expected


@pytest.mark.slow
def test_trees_on_two_ranks(tiny_model, draft):
    speculation = {"speculation": "draft", "draft_model": draft, "draft_branches": 2}
    with LLM(tiny_model, tensor_parallel=2, **speculation, **TIGHT) as llm:
        assert generate(llm, LONG) == generate(tiny_model, LONG)


@pytest.mark.slow
def test_ngram_halves_the_steps_on_text_that_repeats():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = "The quick brown fox jumps over the lazy dog. " * 4
    params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    llm = LLM(model, backend="cpu", speculation="ngram")
    steps = watch_steps(llm)
    assert generate(llm, params, [prompt]) == generate(model, params, [prompt])
    assert len(steps) <= 20


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"speculation": "eagle"}, "speculation must be one of none, ngram, draft"),
        ({"speculation": "draft"}, "needs draft_model"),
        ({"speculation": "draft", "draft_model": "./absent"}, "absent.*no such folder"),
        ({"speculation": "ngram", "overlap": True}, "speculation .* overlap=true"),
        ({"speculation": "ngram", "policy": "static"}, "speculation .* policy=static"),
        ({"draft_tokens": 0}, "draft_tokens"),
        ({"draft_branches": 17}, "draft_branches .* at most 16"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny_model, settings, cause):
    with pytest.raises(SettingError, match=cause):
        LLM(tiny_model, **settings)


@pytest.mark.parametrize("branches", [1, 2])
@pytest.mark.parametrize(("rows", "draft_rows"), [(320, 260), (260, 320)])
def test_a_draft_model_may_pad_the_same_tokens_to_other_rows(rows, draft_rows, branches, tmp_path):
    def with_rows(name, count):
        folder = save_tiny_model(tmp_path / name, vocab_size=320)
        rewrite_config(folder, vocab_size=count)
        rewrite_tensors(
            folder / "model.safetensors",
            lambda old: {key: x[:count] if len(x) == 320 else x for key, x in old.items()},
        )
        return folder

    model = with_rows("model", rows)
    llm = LLM(
        model,
        backend="cpu",
        speculation="draft",
        draft_model=with_rows("draft", draft_rows),
        draft_branches=branches,
    )
    prompts = [[*prompt, rows - 1] for prompt in PROMPTS]
    steps = watch_steps(llm)
    assert generate(llm, MIXED, prompts) == generate(model, MIXED, prompts)
    assert len(steps) < LONG.max_tokens  # so some draft tokens were kept


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path, vocab_size=300)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SettingError, match=r"vocabulary of 300.*their tokenizers differ"):
        LLM(tiny_model, speculation="draft", draft_model=other)


def test_trees_are_refused_for_a_kernel_file_without_them(tiny_model, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from batchline_kernels import reference\n"
        "def chunked_prefill(q, k_cache, v_cache, block_table, kv_lens, cu_seqlens_q):\n"
        "    return reference.chunked_prefill(**locals())\n"
    )
    with pytest.raises(SettingError, match=r"chunked_prefill declines .* lacks parents"):
        LLM(tiny_model, backend=file, speculation="ngram", draft_branches=2)
