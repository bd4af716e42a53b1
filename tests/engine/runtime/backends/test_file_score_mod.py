"""A kernel file's score_mod, and a sparse rule over a kernel file, through the engine."""

from dataclasses import replace

import pytest

from batchline import LLM
from batchline.checks import SettingError
from support.generation import GREEDY, generate
from support.kernel_files import PLAIN, WRAPPER, save
from support.tiny_models import random_prompts, rewrite_config, save_tiny_model

WINDOW = 6
IN_PYTORCH = f"""
def score_mod(score, head, q_position, k_position):
    return score.where(q_position - k_position < {WINDOW}, -float("inf"))
"""
IN_TRITON = f"""
import triton
import triton.language as tl

@triton.jit
def score_mod(score, head, q_position, k_position):
    return tl.where(q_position - k_position < {WINDOW}, score, -float("inf"))
"""
FEW = replace(GREEDY, max_tokens=3)
PROMPTS = random_prompts(27)  # a prompt, a chunk, and then decodes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "mistral", sliding_window=None)


@pytest.mark.parametrize("source", [IN_PYTORCH, IN_TRITON], ids=["PyTorch", "Triton"])
def test_a_window_as_a_score_mod_is_the_models_own(model, tmp_path, source):
    windowed = save_tiny_model(tmp_path, "mistral")
    rewrite_config(windowed, sliding_window=WINDOW)
    scored = replace(FEW, logprobs=0)
    (expected,) = LLM(windowed, backend="cpu").generate(PROMPTS, scored)
    llm = LLM(model, backend=save(tmp_path, source), chunk_size=16, dtype="float32")
    (found,) = llm.generate(PROMPTS, scored)
    assert found.logprobs == [pytest.approx(each, abs=1e-3) for each in expected.logprobs]
    assert [found.token_ids] != generate(model, FEW, PROMPTS)
    assert llm.executor.backend.uses_triton == (source is IN_TRITON)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (IN_PYTORCH, {"tensor_parallel": 2}, "score_mod does not work with tensor_parallel"),
        (IN_PYTORCH, {"cascade": True}, "lacks cascade"),
        (IN_PYTORCH.replace("score.where", "score.were"), {}, "score_mod.*AttributeError"),
        (PLAIN + IN_PYTORCH, {}, "its signature lacks score_mod"),
        (PLAIN, {"sparse": "quest"}, "its signature lacks selected_blocks"),
        (WRAPPER.replace(", **options)\n", ")\n"), {"sparse": "quest"}, "ignores selected_blocks"),
    ],
    ids=["ranks", "cascade", "a mistake", "own kernels", "sparse", "ignored"],
)
def test_what_would_be_dropped_is_refused(model, tmp_path, source, settings, message):
    with pytest.raises(SettingError, match=message):
        LLM(model, backend=save(tmp_path, source), **settings)


def test_a_files_decode_gets_the_rules_selection(model, tmp_path):
    sparse = {"sparse": "quest", "sparse_blocks": 2, "block_size": 4, "dtype": "float32"}
    found = generate(model, FEW, PROMPTS, backend=save(tmp_path, WRAPPER), **sparse)
    assert found == generate(model, FEW, PROMPTS, **sparse) != generate(model, FEW, PROMPTS)
