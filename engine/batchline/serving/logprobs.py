"""The `logprobs` object of /v1/completions, which names tokens by their text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batchline.serving.errors import JsonObject
from batchline.text.detokenizer import Placed, Vocabulary


class Scored(NamedTuple):
    placed: Placed
    logprobs: Mapping[int, float] | None  # its own, then the alternatives'


def logprobs_table(rows: Sequence[Scored], vocabulary: Vocabulary, text_length: int) -> JsonObject:
    """Tokens that the text leaves out at its end, as it does a stop string, are placed there."""
    return {
        "tokens": [_name(placed.token, placed.piece) for placed, _ in rows],
        "token_logprobs": [scores[placed.token] if scores else None for placed, scores in rows],
        "top_logprobs": [
            _by_name(placed, scores, vocabulary) if scores else None for placed, scores in rows
        ],
        "text_offset": [min(placed.offset, text_length) for placed, _ in rows],
    }


def _name(token: int, piece: bytes) -> str:
    try:
        return piece.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return f"token_id:{token}"


def _by_name(own: Placed, logprobs: Mapping[int, float], vocabulary: Vocabulary) -> JsonObject:
    """No two share a name, or a client could take a token for the likeliest when it is not."""
    named: JsonObject = {}
    for token, logprob in logprobs.items():
        name = _name(token, own.piece if token == own.token else vocabulary.piece(token))
        named[f"token_id:{token}" if name in named else name] = logprob
    return named
