"""Sparse decode through the engine, held to Quest as transformers' attention would compute it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from batchline import LLM
from batchline.checks import SettingError
from batchline.runtime.backends.flash_backend import FlashBackend
from batchline.sparse import quest, selector
from support.generation import GREEDY, generate
from support.stand_in_gpu import FREE_BYTES, stand_in_gpu
from support.tiny_models import ONE_KV_HEAD, random_prompts, save_tiny_model

BLOCK = 4
SPARSE = {"sparse": "quest", "sparse_blocks": 3, "block_size": BLOCK}
PROMPTS = random_prompts(33, 21, 1, 26)
PARAMS = replace(GREEDY, max_tokens=14)
RULE = """
import torch
from batchline import SparseRule

class Mine(SparseRule):
    def summarise(self, keys):
        return {summarise}

    def choose(self, q, summaries, newest, count):
        return {choose}
"""
NEWEST = "newest.expand(-1, q.shape[1], 1)"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def rule(folder, summarise="keys.mean(2)", choose=NEWEST):
    (folder / "rule.py").write_text(RULE.format(summarise=summarise, choose=choose))
    return f"{folder / 'rule.py'}:Mine"


def textbook_quest(module, q, k, v, mask, scaling, prompt_length, **_):
    """Attention for transformers, in which a token after the prompt sees Quest's blocks alone."""
    group = q.shape[1] // k.shape[1]
    scores = q @ k.repeat_interleave(group, 1).mT * scaling
    scores += torch.full_like(scores, -torch.inf).triu(1)
    for row in range(prompt_length, q.shape[2]):
        for head, keys in enumerate(k[0, :, : row + 1]):
            heads = slice(head * group, (head + 1) * group)
            queries = q[0, heads, row]
            bounds = {
                place: torch.maximum(queries * block.amin(0), queries * block.amax(0)).sum(1).max()
                for place, block in list(enumerate(keys.split(BLOCK)))[1:-1]
            }
            for place in sorted(bounds, key=bounds.get)[: 2 - SPARSE["sparse_blocks"]]:
                scores[0, heads, row, place * BLOCK : (place + 1) * BLOCK] = -torch.inf
    return (scores.softmax(-1) @ v.repeat_interleave(group, 1)).transpose(1, 2), None


@pytest.fixture(scope="module")
def expected(model):
    """Return the engine's tokens, once the textbook has agreed with each of them."""
    import transformers

    transformers.AttentionInterface.register("quest", textbook_quest)
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="quest")
    outputs = generate(model, PARAMS, PROMPTS, **SPARSE)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        with torch.no_grad():
            logits = peer(torch.tensor([prompt + output]), prompt_length=len(prompt)).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == output
    return outputs


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "reference"},
        {"chunk_size": 4},  # which leaves chunks of one token
        {"overlap": True},
        {"policy": "static", "max_num_seqs": 3},
        pytest.param({"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_quest_gives_the_textbooks_tokens(model, expected, settings):
    with LLM(model, **{"backend": "cpu"} | SPARSE | settings) as llm:
        assert generate(llm, PARAMS, PROMPTS) == expected


def test_a_large_batch_is_chosen_for_in_slices(model, expected, monkeypatch):
    monkeypatch.setattr(selector, "MAX_GATHERED_BYTES", 1)
    assert generate(model, PARAMS, PROMPTS, **SPARSE) == expected


@pytest.mark.parametrize(
    "settings",
    [{}, {"chunk_size": 7}, {"overlap": True}, {"prefix_caching": True}, {"kv_dtype": "int8"}],
    ids=str,
)
def test_preemption_and_reused_blocks_change_nothing(model, expected, settings):
    if "kv_dtype" in settings:
        expected = generate(model, PARAMS, PROMPTS, **SPARSE | settings)
    llm = LLM(model, backend="cpu", num_blocks=19, **SPARSE | settings)
    for layer in llm.executor.model.layers:  # as if earlier requests had left them
        layer.selector.summaries[:-2].normal_(std=1e6)
    submit = llm.executor.submit
    spans = []
    llm.executor.submit = lambda plan: spans.extend(plan.spans) or submit(plan)
    for _ in range(2):
        assert generate(llm, PARAMS, PROMPTS) == expected
    assert any(len(span.tokens) > 1 and span.end > span.prompt_length for span in spans)


def test_cached_prefixes_bring_their_summaries(model, expected):
    llm = LLM(model, backend="cpu", prefix_caching=True, num_blocks=64, **SPARSE)
    generate(llm, replace(GREEDY, max_tokens=1), PROMPTS)
    llm.add_request(PROMPTS[0], replace(GREEDY, max_tokens=1))
    assert llm.engine.step().plan.load.prefix_hit_tokens == 32
    llm.abort(len(PROMPTS))
    assert generate(llm, PARAMS, PROMPTS) == expected


@pytest.mark.parametrize("settings", [{}, {"kv_dtype": "fp8"}, {"block_size": 1}], ids=str)
def test_enough_blocks_give_the_dense_tokens(model, expected, settings):
    dense = generate(model, PARAMS, PROMPTS, **settings)
    assert dense != expected
    enough = SPARSE | settings | {"sparse_blocks": 47}
    assert generate(model, PARAMS, PROMPTS, **enough) == dense


def test_a_quantised_caches_summaries_are_of_the_keys_that_it_returns(model):
    llm = LLM(model, backend="cpu", kv_dtype="int8", **SPARSE)
    generate(llm, replace(GREEDY, max_tokens=1), random_prompts(BLOCK))
    layer = llm.executor.model.layers[0]
    keys = layer.cache.k[0] * layer.cache.k_scale[0, ..., None]
    assert torch.equal(layer.selector.summaries[0], torch.cat([keys.amin(0), keys.amax(0)], -1))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_a_layer_with_a_window_reads_it_whole_and_the_others_choose(tmp_path, family):
    model = save_tiny_model(tmp_path, family)
    llm = LLM(model, backend="cpu", **SPARSE)
    assert all(
        (layer.selector is None) == bool(layer.window) for layer in llm.executor.model.layers
    )
    found = generate(llm, PARAMS, PROMPTS)
    assert found == generate(model, PARAMS, PROMPTS, free_behind_window=False, **SPARSE)
    assert found != generate(model, PARAMS, PROMPTS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs the interpreter")
@pytest.mark.filterwarnings("error:CUDA graphs are off")
@pytest.mark.parametrize("kv_dtype", ["auto", pytest.param("int8", marks=pytest.mark.slow)])
def test_triton_chooses_inside_a_padded_graph(tmp_path, kv_dtype):
    model = save_tiny_model(tmp_path, num_hidden_layers=1, **ONE_KV_HEAD)
    settings = SPARSE | {"dtype": "float32", "kv_dtype": kv_dtype, "max_num_seqs": 4}
    prompts = random_prompts(22, 19, 17)  # three decodes, in a graph for four
    params = replace(GREEDY, max_tokens=7)
    on_cpu = generate(model, params, prompts, **settings)
    assert on_cpu != generate(model, params, prompts)
    with stand_in_gpu() as gpu:
        llm = LLM(model, max_model_len=64, **settings)
        assert generate(llm, params, prompts) == on_cpu
    assert gpu.replays > len(gpu.live_graphs())
    assert [shape[:2] for shape in llm.executor.graphs._replays] == [(4, 8)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs the interpreter")
def test_the_summaries_come_out_of_the_pools_memory(model):
    small = {"max_num_seqs": 2, "chunk_size": 16, "max_model_len": 64, "gpu_memory_fraction": 0.5}
    with stand_in_gpu():
        layers = LLM(model, prefix_caching=True, **small | SPARSE).executor.model.layers
    held = [each for layer in layers for each in (*layer.cache[:2], layer.selector.summaries)]
    assert 0.45 < sum(tensor.nbytes for tensor in held) / FREE_BYTES < 0.5


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs the interpreter")
@pytest.mark.filterwarnings("error:CUDA graphs are off")
def test_a_warm_up_captures_a_graph_for_each_width(tmp_path):
    model = save_tiny_model(tmp_path, num_hidden_layers=1, **ONE_KV_HEAD)
    with stand_in_gpu() as gpu:
        llm = LLM(model, dtype="float32", max_num_seqs=2, max_model_len=16, **SPARSE)
        llm.executor.warm_up()
        assert len(gpu.live_graphs()) == len(llm.executor.graphs.shapes.all()) == 6


def test_quests_own_file_is_a_users_rule(model, expected):
    assert len(Path(quest.__file__).read_text().splitlines()) < 60
    from_file = SPARSE | {"sparse": f"{quest.__file__}:Quest"}
    assert generate(model, PARAMS, PROMPTS, **from_file) == expected


def test_repeated_and_impossible_places_are_skipped(model, tmp_path):
    def tokens(*places):
        choose = f"torch.cat([{', '.join(places)}], -1)[..., :count].expand(-1, q.shape[1], -1)"
        settings = SPARSE | {"sparse": rule(tmp_path, choose=choose), "sparse_blocks": 5}
        return generate(model, PARAMS, PROMPTS[:2], **settings)

    plain = tokens("newest", "0 * newest")
    assert tokens("newest", "0 * newest", "newest", "newest + 2**40", "-2 - newest") == plain
    assert tokens("newest") != plain


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"summarise": "keys[0]"}, r"Mine.summarise: must return a tensor of \(blocks"),
        ({"summarise": "1 / 0"}, "Mine.summarise: raised ZeroDivisionError"),
        ({"choose": "q[..., 0]"}, "Mine.choose: must return int32 or int64"),
        ({"choose": "newest.expand(-1, 2, 4)"}, "to count=3, but returned torch.int64 of"),
        ({"choose": "q @ q"}, "Mine.choose: raised RuntimeError"),
    ],
)
def test_a_hook_that_fails_is_named(model, tmp_path, hooks, message):
    with pytest.raises(SettingError, match=message):
        generate(model, **SPARSE | {"sparse": rule(tmp_path, **hooks)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparse": "qwest"}, "sparse must be none, quest or file.py:Class"),
        ({"sparse": None}, "sparse must be none, quest or file.py:Class"),
        ({"sparse": "absent.py:Mine"}, "no such file"),
        ({"sparse": f"{quest.__file__}:Mine"}, "could not be loaded"),
        ({"sparse": f"{quest.__file__}:Tensor"}, "subclass of batchline.SparseRule"),
        ({"sparse_blocks": 1}, "sparse_blocks must be an integer from 2"),
        ({"speculation": "ngram"}, "sparse does not work with speculation"),
        ({"cascade": True}, "sparse does not work with cascade"),
        ({"mixed_kernel": True}, "sparse does not work with mixed_kernel"),
        ({"tensor_parallel": 4}, "at most the model's KV heads"),
    ],
)
def test_what_it_cannot_serve_is_refused(model, settings, message):
    with pytest.raises(SettingError, match=message):
        LLM(model, **SPARSE | settings)


@pytest.mark.parametrize(
    ("name", "message"),
    [("mistralai/Mistral-7B-v0.1", "sliding window"), ("deepseek-ai/DeepSeek-V3", "latent")],
)
def test_a_model_that_it_cannot_serve_is_refused(name, message):
    with pytest.raises(SettingError, match=f"sparse .*{message}"):
        LLM(name, random_weights=True, **SPARSE)


def test_flash_is_refused(model):
    config = LLM(model, **SPARSE).config
    with pytest.raises(SettingError, match="backend=flash lacks sparse"):
        FlashBackend(config, torch.device("cpu"), torch.float16).check_settings()
