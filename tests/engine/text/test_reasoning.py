"""A chat's answer holds none of its reasoning, in the library and through the server."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import torch

from batchline import SamplingParams
from batchline.runtime import executor
from batchline.spec.files import ModelFiles
from batchline.text.tokenizer import Tokenizer
from support.servers import serving
from support.tiny_models import save_tiny_model

HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)
ASKED = "<|start|>user<|message|>3 + 4?<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Add up.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def add_tokens(folder, special=(), ordinary=()):
    path = str(folder / "tokenizer.json")
    pipeline = tokenizers.Tokenizer.from_file(path)
    pipeline.add_special_tokens(list(special))
    pipeline.add_tokens(list(ordinary))
    pipeline.save(path)


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("harmony"), vocab_size=264)
    add_tokens(folder, special=HARMONY)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def read(folder, prompt, reply, stops=()):
    """Return the reasoning and the answer, and check that each only grows."""
    tokenizer = Tokenizer(ModelFiles(folder))
    stream = tokenizer.stream(tokenizer.encode(prompt), stops, chat=True)
    shown = []
    for token in tokenizer.encode(reply):
        if stream.add(token):
            break
        shown.append((stream.reasoning, stream.text(finished=False)))
    last = stream.reasoning, stream.text(finished=True)
    assert all(all(map(str.startswith, last, earlier)) for earlier in shown)
    return last


@pytest.mark.parametrize(
    ("prompt", "reply", "stops", "expected"),
    [
        (ASKED, f"{THOUGHT}{FINAL}7", (), ("Add up.", "7")),
        (ASKED, f"{FINAL}analysis final", (), ("", "analysis final")),
        (ASKED, f"{THOUGHT}{THOUGHT}{FINAL}é", (), ("Add up.\nAdd up.", "é")),
        (ASKED, f"{THOUGHT}{FINAL}7. So", (".", "final"), ("Add up.", "7")),
        (ASKED, f"{THOUGHT}{FINAL}7", ("<|end|>",), ("Add up.", "")),
        (ASKED, "<|channel|>analysis<|message|>Add", (), ("Add", "")),
        (ASKED, f"{THOUGHT}<|channel|>fin", (), ("Add up.", "")),
        (ASKED, "<|channel|>final <|constrain|>json<|message|>{}", (), ("", "{}")),
        (ASKED, f"<|channel|>commentary<|message|>So:<|end|>{FINAL}7", (), ("", "So:\n7")),
        (ASKED, "<|channel|>commentary to=functions.f<|message|>{}", (), ("{}", "")),
        (ASKED, " to=functions.f<|channel|>commentary<|message|>{}", (), ("{}", "")),
        (ASKED, " too plain", (), ("", " too plain")),
        (f"{ASKED}<|channel|>analysis<|message|>", f"Add.<|end|>{FINAL}7", (), ("Add.", "7")),
        (f"{ASKED}<|channel|>", "analysis<|message|>Add.", (), ("Add.", "")),
        (ASKED.removesuffix("assistant"), f"assistant{FINAL}7", (), ("", "7")),
        (ASKED + FINAL, "7", (), ("", "7")),
        ("another template", f"{THOUGHT}{FINAL}7", (), ("Add up.", "7")),
    ],
)
def test_harmony_channels(harmony, prompt, reply, stops, expected):
    assert read(harmony, prompt, reply, stops) == expected


@pytest.mark.parametrize(
    ("prompt", "reply", "stops", "expected"),
    [
        ("3 + 4?", "<think>\nAdd\nup.\n</think>\n\n7\n", (), ("Add\nup.", "7\n")),
        ("3 + 4?", "\n<think>\nAdd.\n</think>\n\n7\nSo", ("\n",), ("Add.", "7")),
        ("3 + 4?", "<think>\nAdd", (), ("Add", "")),
        ("3 + 4?", "<think>Add.</think>7", ("</think>",), ("Add.", "")),
        ("3 + 4?<think>\n", "Add.\n</think>\n\n7", (), ("Add.", "7")),
        ("3 + 4?<think>\n\n</think>\n\n", "7", (), ("", "7")),
        ("What is <think>? Reply:", "A <think> tag", (), ("", "A <think> tag")),
    ],
)
def test_thinking_tags(tiny_model, tmp_path, prompt, reply, stops, expected):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    add_tokens(folder, ordinary=["<think>", "</think>"])
    assert read(folder, prompt, reply, stops) == expected


def test_thinking_tags_may_be_special_tokens(tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    add_tokens(folder, special=["[THINK]", "[/THINK]"])
    assert read(folder, "3 + 4?", "[THINK]Add.[/THINK]7") == ("Add.", "7")


def test_a_conversation_with_a_model_that_reasons(harmony, monkeypatch):
    script = Tokenizer(ModelFiles(harmony)).encode(f"{THOUGHT}{FINAL}7<eos>")
    sample = executor.sample

    def scripted(logits, rows, *rest, **options):
        forced = torch.zeros_like(logits)
        forced[:, remaining.pop(0)] = 100
        return sample(forced, rows, *rest, **options)

    monkeypatch.setattr(executor, "sample", scripted)
    question = {"role": "user", "content": "3 + 4?"}
    with serving(str(harmony), overlap=False) as server:

        def ask(*messages, **options):
            remaining[:] = script
            create = server.client.chat.completions.create
            return create(model=server.model, messages=messages, **options)

        remaining = list(script)
        output = server.llm.chat([question], SamplingParams(max_tokens=99))
        assert (output.reasoning, output.text, output.token_ids) == ("Add up.", "7", script)

        message = ask(question).choices[0].message
        assert (message.reasoning, message.content) == ("Add up.", "7")
        deltas = [chunk.choices[0].delta for chunk in ask(question, stream=True)]
        assert "".join(delta.content for delta in deltas) == "7"
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Add up."
        (cut,) = ask(question, max_tokens=13).choices
        assert (cut.message.reasoning, cut.message.content) == ("Add", "")

        for sent_back, content in [
            (message, "7"),
            ({"role": "assistant", "content": None, "reasoning_content": "Add"}, ""),
        ]:
            plain = [question, {"role": "assistant", "content": content}, question]
            length = len(server.llm.tokenizer.encode_chat(plain))
            assert ask(question, sent_back, question).usage.prompt_tokens == length
