"""Tokenizers, chat templates and generation configs as published, against transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.spec.files import ModelFiles
from batchline.text.tokenizer import Tokenizer
from support.tiny_models import oracle

PROMPT = [5, 6, 7]
GREEDY = {"max_tokens": 12, "temperature": 0}
MESSAGES = [
    {"role": "user", "content": "a <b> & é"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "麒麟"},
]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def llama2(folder):
    """Save a tokenizer like Llama 2's, which adds a leading space and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁a", "▁b"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    write(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    return folder


def write(folder, name, **fields):
    (folder / name).write_text(json.dumps(fields))


def third_token(folder):
    """Return the model's first three tokens, and how the last is spelled."""
    ((tokens, _),) = oracle(folder, [PROMPT], 3)
    assert tokens[2] not in tokens[:2]
    return tokens, AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(tokens[2])


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_an_end_token_that_only_the_tokenizer_names_ends_generation(folder, name):
    tokens, spelling = third_token(folder)
    write(folder, name, eos_token=spelling)
    assert AutoTokenizer.from_pretrained(folder).eos_token_id == tokens[2]
    stopped, ignored = LLM(folder, backend="reference").generate(
        [PROMPT, PROMPT], [SamplingParams(**GREEDY), SamplingParams(**GREEDY, ignore_eos=True)]
    )
    assert (stopped.token_ids, stopped.finish_reason) == (tokens, "stop")
    assert ignored.finish_reason == "length"


def test_a_stop_string_that_is_a_special_token_stops(folder):
    tokens, spelling = third_token(folder)
    write(folder, "tokenizer_config.json", additional_special_tokens=[spelling])
    theirs = AutoTokenizer.from_pretrained(folder)
    assert tokens[2] in theirs.all_special_ids
    llm = LLM(folder, backend="reference")
    (output,) = llm.generate([PROMPT], SamplingParams(**GREEDY, stop=spelling))
    assert (output.token_ids, output.finish_reason) == (tokens, "stop")
    assert output.text == theirs.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.parametrize("prompt", ["麒麟", "🙂", "a é🙂é", "a\ufffd", "a" + "</s>" * 70, "", " "])
@pytest.mark.parametrize("reply", [["▁a", "▁b"], ["</s>", "▁a"], ["▁", "<0xC3>", "<0xA9>", "▁b"]])
def test_a_reply_keeps_its_leading_space_after_any_prompt(llama2, prompt, reply):
    theirs = AutoTokenizer.from_pretrained(llama2)
    ours = Tokenizer(ModelFiles(llama2))
    tokens = ours.encode(prompt)
    assert tokens == theirs(prompt).input_ids and tokens[0] == theirs.bos_token_id
    reply = theirs.convert_tokens_to_ids(reply)
    stream = ours.stream(tokens, stops=())
    for token in reply:
        stream.add(token)
    before, whole = theirs.decode([tokens, tokens + reply], skip_special_tokens=True)
    assert before + stream.text(finished=True) == whole


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{{ bos_token }}{{ messages | tojson(indent=1) }}{{ eos_token }}",
        "{% if tools is not none %}tools{% endif %}{{ messages[0].content }}",
        [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}],
    ],
)
def test_a_chat_template_gives_transformers_tokens(llama2, template):
    (llama2 / "chat_template.jinja").unlink()
    write(llama2, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=template)
    theirs = AutoTokenizer.from_pretrained(llama2)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(ModelFiles(llama2)).encode_chat(MESSAGES) == expected != []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    write(folder, "tokenizer_config.json", eos_token="<eos>")

    def chat():
        return LLM(folder, backend="reference").chat(MESSAGES, SamplingParams(**GREEDY))

    expected = chat()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert chat() == expected


def test_a_checkpoints_own_code_is_never_run(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoTokenizer": [None, "own.Own"]}
    write(folder, "tokenizer_config.json", tokenizer_class="Own", auto_map=classes)
    with pytest.raises(SettingError, match="custom code"):
        Tokenizer(ModelFiles(folder))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", "{}"),
        ("tokenizer_config.json", "{"),
        ("generation_config.json", '{"eos_token_id": "</s>"}'),
    ],
)
def test_a_broken_file_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(SettingError, match=name):
        LLM(folder, backend="reference")


def test_threads_share_a_tokenizer_whose_file_asks_for_truncation(folder):
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pipeline.enable_truncation(4)
    pipeline.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(ModelFiles(folder))

    def round_trip(text):
        return tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": text}]))

    texts = [f"{index} é" * 200 for index in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(round_trip, texts)) == [f"<user>{t}\n<assistant>" for t in texts]
