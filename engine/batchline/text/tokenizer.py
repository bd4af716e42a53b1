"""Text to token ids and back, and the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchline.checks import SettingError
from batchline.spec.files import ModelFiles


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
        # Unlike `encode`, this releases the GIL, so a long prompt does not hold up a running engine.
        return list(
            self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        try:
            text = self._chat_template.render(messages=messages, add_generation_prompt=True)
        except (jinja2.TemplateError, TypeError) as error:
            raise SettingError(f"the chat template refused the messages: {error}") from None
        return self.encode(text, add_special_tokens=False)  # the template writes them

    @cached_property
    def _chat_template(self) -> jinja2.Template:
        config = self._files.read_json("tokenizer_config.json")
        source = config.get("chat_template")
        if isinstance(source, list):
            source = next(
                (entry["template"] for entry in source if entry["name"] == "default"), None
            )
        if path := self._files.find("chat_template.jinja"):
            source = path.read_text("utf-8-sig")
        if not source:
            raise self._files.error("it has no chat template")

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        helpers = {
            "raise_exception": refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        return environment.from_string(source, globals=special | helpers)


def read_eos_ids(files: ModelFiles) -> frozenset[int]:
    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        value = files.read_json(name).get("eos_token_id")
        ids.update([value] if isinstance(value, int) else value or ())
    return frozenset(ids)
