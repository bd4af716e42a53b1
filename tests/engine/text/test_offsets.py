"""Text, tokens and offsets agree, however a prompt ends and however a reply begins and ends."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from batchline.llm import RequestOutput
from batchline.serving.protocol import Completion
from batchline.serving.responses import CompletionChoice, Scored, logprobs_table
from batchline.spec.files import ModelFiles
from batchline.text.tokenizer import Tokenizer

KINDS = ("byte level", "byte fallback")
texts = st.text("ab é€🙂\ufffd", max_size=8)
stops = st.lists(st.text("ab é🙂", min_size=1, max_size=2), max_size=1)


@cache
def tokenizer_of(kind):
    if kind == "byte level":
        # Some of these tokens end one character and begin the next.
        merges = [("Ġ", "a"), ("Ġ", "Ã"), ("©", "a"), ("¬", "ð"), ("ð", "Ł")]
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        pipeline = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges))
        pipeline.normalizer = normalizers.NFC()
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.post_processor = processors.ByteLevel(trim_offsets=True)
        pipeline.decoder = decoders.ByteLevel()
        pipeline.add_special_tokens(["<s>"])
    else:
        pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
        vocab = {piece: index for index, piece in enumerate(pieces)}
        pipeline = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        pipeline.normalizer = normalizers.Sequence(steps)
        pipeline.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        pipeline.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        pipeline.add_special_tokens(["<s>"])
    with TemporaryDirectory() as folder:
        pipeline.save(str(Path(folder) / "tokenizer.json"))
        return Tokenizer(ModelFiles(folder))


def answer(tokenizer, prompt, reply, stops=(), echo=False):
    """Return the server's text, token names and offsets, which must be the same when streamed."""
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    stream = tokenizer.stream(ids, stops)
    outputs = []
    for count, token in enumerate(reply, 1):
        finished = stream.add(token) or count == len(reply)
        outputs.append(
            RequestOutput(
                request_id=0,
                prompt_token_ids=ids,
                token_ids=reply[:count],
                text=stream.text(finished),
                new_text="",
                finish_reason="stop" if finished else None,
                error=None,
                logprobs=[{each: -1.0} for each in reply[:count]],
                prompt_logprobs=[{each: -1.0} for each in ids] if echo else None,
            )
        )
        if finished:
            break

    def joined(outputs):
        choice = CompletionChoice(0, Completion(prompt=prompt, echo=echo, logprobs=0), tokenizer)
        parts = list(map(choice.advance, outputs))
        names, offsets, tops = (
            [item for part in parts for item in part["logprobs"][key]]
            for key in ("tokens", "text_offset", "top_logprobs")
        )
        assert [list(top) for top in tops] == [[name] for name in names]
        assert len(names) == len(outputs[-1].token_ids) + echo * len(ids)
        return "".join(part["text"] for part in parts), names, offsets

    assert joined(outputs) == joined(outputs[-1:])
    return joined(outputs)


def assert_tokens_are_at_their_offsets(text, names, offsets, cut_short=False):
    assert offsets == sorted(offsets) and offsets[-1] <= len(text)
    for name, offset in zip(names, offsets, strict=True):
        if name != "<s>" and not name.startswith("token_id:"):
            written = text[offset : offset + len(name)]
            assert name.startswith(written) if cut_short else name == written


@pytest.mark.parametrize("kind", KINDS)
@given(texts, stops, st.booleans(), st.data())
def test_a_text_may_be_cut_between_any_tokens(kind, text, stops, echo, data):
    tokenizer = tokenizer_of(kind)
    text = f"a{text}b"
    tokens = tokenizer.encode(text)
    start = data.draw(st.integers(1, len(tokens) - 1))
    end = data.draw(st.integers(start + 1, len(tokens)))
    reply = tokens[start:end]
    reply.insert(data.draw(st.integers(0, len(reply))), tokenizer.vocabulary.added["<s>"])

    def characters_before(cut):
        pipeline = tokenizer._pipeline
        if kind == "byte level":  # each character of a token is one byte
            size = sum(len(pipeline.id_to_token(token)) for token in tokens[:cut])
            return len(text.encode()[:size].decode(errors="ignore"))
        return pipeline.encode(text).offsets[cut][0] if cut < len(tokens) else len(text)

    expected = text[characters_before(start) : characters_before(end)]
    expected = expected.partition(stops[0])[0] if stops else expected
    if echo:
        lead = {"byte level": "", "byte fallback": "<s> " if start > 1 else "<s>"}[kind]
        expected = lead + text[: characters_before(start)] + expected
    found, names, offsets = answer(tokenizer, tokens[:start], reply, stops, echo)
    assert found == expected
    assert_tokens_are_at_their_offsets(found, names, offsets, cut_short=bool(stops))


@pytest.mark.parametrize("kind", KINDS)
@given(texts, st.booleans(), st.data())
def test_tokens_in_any_order_are_at_their_offsets(kind, prompt, echo, data):
    tokenizer = tokenizer_of(kind)
    pool = [*tokenizer.encode("a é€🙂 a€é\ufffd<s>"), 5000]  # a model may have spare rows
    tokens = st.lists(st.sampled_from(pool), min_size=1, max_size=8)
    prompt = data.draw(st.just(f"b{prompt}") | tokens)
    reply = data.draw(tokens)
    text, names, offsets = answer(tokenizer, prompt, reply, echo=echo)
    assert_tokens_are_at_their_offsets(text, names, offsets)
    if kind == "byte level" and isinstance(prompt, str):
        assert text.rstrip("\ufffd") == (echo * prompt + tokenizer.decode(reply)).rstrip("\ufffd")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reply_bytes", [0, 1])
def test_a_character_that_the_reply_does_not_complete_is_left_out(kind, reply_bytes):
    tokenizer = tokenizer_of(kind)
    *prompt, second, _, last = tokenizer.encode("a€b")
    assert answer(tokenizer, prompt, [second] * reply_bytes + [last])[0] == "b"


def test_an_echoed_text_is_the_users_own_though_the_tokenizer_normalises_it():
    tokenizer = tokenizer_of("byte level")
    text, _, offsets = answer(tokenizer, "e\u0301b a", tokenizer.encode("b"), echo=True)
    assert (text, offsets) == ("e\u0301b ab", [0, 0, 2, 3, 5])


def test_alternatives_that_read_the_same_stay_apart():
    tokenizer = tokenizer_of("byte fallback")
    placed = tokenizer.place_tokens("ab")[-1]
    as_byte = 1 + ord("b")
    row = Scored(placed, {placed.token: -2.0, as_byte: -1.0})
    table = logprobs_table([row], tokenizer.vocabulary, text_length=2)
    assert table["top_logprobs"] == [{"b": -2.0, f"token_id:{as_byte}": -1.0}]
