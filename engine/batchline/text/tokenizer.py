"""A checkpoint's tokenizer and chat template, as transformers reads them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import tokenizers

from batchline.checks import SettingError
from batchline.spec.files import ModelFiles
from batchline.text.detokenizer import Placed, Vocabulary
from batchline.text.stream import TextStream

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class TextEncoder:
    """Encodes with only the tokenizers library. It is thread-safe, as `pipeline` never changes."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        self._pipeline = pipeline

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SettingError(f"the prompt is not valid Unicode: {error.reason}") from None
        # Unlike `encode`, this releases the GIL, so a long prompt does not hold up the engine.
        (encoding,) = self._pipeline.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)


def read_tokenizer_json(files: ModelFiles) -> TextEncoder:
    """Load tokenizer.json as it stands, for callers that must avoid transformers and its torch."""
    with files.blaming("tokenizer.json"):
        return TextEncoder(tokenizers.Tokenizer.from_str(files.read_text("tokenizer.json")))


class Tokenizer(TextEncoder):
    """A thread-safe tokenizer with a chat template.

    transformers' own calls set truncation and padding on the shared pipeline, which is not safe. So
    transformers builds the pipeline and renders chats, and we encode and decode with it directly.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._pretrained = _load_pretrained(files)
        super().__init__(self._pretrained.backend_tokenizer)
        self.eos_id: int | None = self._pretrained.eos_token_id
        self.vocabulary = Vocabulary(self._pipeline)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._pipeline.decode(tokens, skip_special_tokens=True))

    def stream(self, prompt: Sequence[int], stops: Sequence[str], chat: bool = False) -> TextStream:
        return TextStream(self.vocabulary, prompt, stops, chat)

    def place_tokens(self, text: str) -> list[Placed]:
        """Encode a text and find each token in it, though the tokenizer may have normalised it."""
        (encoding,) = self._pipeline.encode_batch([text])
        starts = []
        covered = 0
        for start, end in encoding.offsets:
            if not end:  # the tokenizer added it
                start = covered
            while start > covered and text[start - 1] == " ":  # some leave out a token's space
                start -= 1
            starts.append(start)
            covered = max(covered, end)
        placed = []
        for token, start, end in zip(encoding.ids, starts, [*starts[1:], len(text)], strict=False):
            piece = self.vocabulary.piece(token)
            space_was_added = piece == b" " + text[start:end].encode()
            placed.append(Placed(token, piece[1:] if space_was_added else piece, start))
        return placed

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Return a chat's prompt. It has its special tokens already, so encoding must add none."""
        if not self._pretrained.chat_template:
            raise self._files.error("it has no chat template")
        try:
            text = self._pretrained.apply_chat_template(
                [dict(message) for message in messages],
                add_generation_prompt=True,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise SettingError(f"the chat template refused the messages: {error}") from None
        return str(text)


def _load_pretrained(files: ModelFiles) -> Any:
    from transformers import (
        CONFIG_MAPPING,
        AutoTokenizer,
        PretrainedConfig,
        PreTrainedTokenizerFast,
    )

    files.require("tokenizer.json")
    for name in SETTINGS_FILES:
        files.read_json(name)  # transformers would not say which file is malformed
    with (
        files.clean_copy("tokenizer.json", "chat_template.jinja", *SETTINGS_FILES) as folder,
        files.blaming("tokenizer.json or its settings cannot be read"),
    ):
        if not files.find("tokenizer_config.json"):
            # AutoTokenizer would guess a class from the family, and rebuild the pipeline as that.
            return PreTrainedTokenizerFast.from_pretrained(folder)
        # The family and the name decide the class: transformers corrects some checkpoints by them.
        model_type = files.read_json("config.json", required=True)["model_type"]
        is_known = model_type in CONFIG_MAPPING  # Kimi-K2's is not
        kind = CONFIG_MAPPING[model_type] if is_known else PretrainedConfig
        config = kind(name_or_path=files.model)
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
