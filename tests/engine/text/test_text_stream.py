import re

import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from batchline.text.detokenizer import Vocabulary
from batchline.text.stream import TextStream


class Pieces:
    """A vocabulary in which token i has the bytes `pieces[i]`."""

    def __init__(self, pieces, special=()):
        self.piece = lambda token, opens_text=False: pieces[token]
        self.special = special


def stream(pieces, stops=()):
    """Return what a reader has been shown after each piece, and at the end."""
    text = TextStream(Pieces(pieces), [], stops)
    shown = []
    for token in range(len(pieces)):
        if text.add(token):
            break
        shown.append(text.text(finished=False))
    return [*shown, text.text(finished=True)]


def test_no_part_of_a_stop_string_over_four_tokens_is_shown():
    assert stream([b"ok <", b"E", b"ND", b"> more"], ["<END>"]) == ["ok "] * 4


def test_a_false_start_of_a_stop_string_is_released():
    assert stream([b"a<", b"E", b"x<"], ["<END>"]) == ["a", "a", "a<Ex", "a<Ex<"]


def test_a_character_split_over_tokens_appears_whole():
    assert stream([b"caf\xc3", b"\xa9 \xf0\x9f", b"\x99\x82", b"\xe2"]) == [
        "caf",
        "café ",
        "café 🙂",
        "café 🙂",
        "café 🙂",
    ]


def test_a_sentencepiece_leading_space_survives():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    text = TextStream(Vocabulary(tokenizer), [0], ())
    text.add(1), text.add(0)
    assert text.text(finished=True) == " two one"


@given(
    st.lists(st.sampled_from(["a", "b", "<s>", "<e>"]), max_size=10),
    st.lists(st.sampled_from(["a", "b", "<s>", "<e>", "<", "e>"]), min_size=1, max_size=3),
)
def test_a_stop_string_may_hold_special_tokens(pieces, stop_parts):
    stop = "".join(stop_parts)
    special = {index: piece for index, piece in enumerate(pieces) if len(piece) > 1}
    text = TextStream(Pieces([piece.encode() for piece in pieces], special), [], [stop])
    shown = []
    expected = ""
    for token in range(len(pieces)):
        spelled = "".join(pieces[: token + 1])
        readings = (spelled, re.sub("<.>", "", spelled))
        expected = min((re.sub("[^ab]", "", one.partition(stop)[0]) for one in readings), key=len)
        stopped = text.add(token)
        assert stopped == any(stop in one for one in readings)
        if stopped:
            break
        shown.append(text.text(finished=False))
    assert text.text(finished=True) == expected
    assert all(map(expected.startswith, shown))


@given(st.text("ab é🙂", max_size=20), st.text("ab é🙂", min_size=1, max_size=3), st.integers(1, 5))
def test_shown_text_only_grows_and_ends_before_the_stop(text, stop, size):
    raw = text.encode()
    shown = stream([raw[at : at + size] for at in range(0, len(raw), size)], [stop])
    assert shown[-1] == text.partition(stop)[0] and all(map(str.startswith, shown[1:], shown))
