"""Text and conversations to token ids, and token ids to text."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2
import tokenizers

from batchline.checks import SettingError
from batchline.spec.files import ModelFiles
from batchline.text.chat_template import load_chat_template


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        path = files.require("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises plain Exception
            raise files.error(f"tokenizer.json cannot be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SettingError(f"the prompt is not valid Unicode: {error.reason}") from None
        # Unlike `encode`, this releases the GIL, so a long prompt does not hold up the engine.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def spell(self, tokens: Sequence[int]) -> str:
        """Unlike `decode`, with the special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The template writes the special tokens, so encoding this must add none."""
        try:
            return self._chat_template.render(messages=messages, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError) as error:
            raise SettingError(f"the chat template refused the messages: {error}") from None

    @cached_property
    def _chat_template(self) -> jinja2.Template:
        return load_chat_template(self._files)


def read_eos_ids(files: ModelFiles) -> frozenset[int]:
    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        value = files.read_json(name).get("eos_token_id")
        ids.update([value] if isinstance(value, int) else value or ())
    return frozenset(ids)
