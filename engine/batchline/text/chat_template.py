"""A model's chat template, with the names that templates expect to find."""

import json
from datetime import datetime
from functools import partial
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchline.spec.files import ModelFiles


def load_chat_template(files: ModelFiles) -> jinja2.Template:
    config = files.read_json("tokenizer_config.json")
    source = config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if path := files.find("chat_template.jinja"):
        source = path.read_text("utf-8-sig")
    if not source:
        raise files.error("it has no chat template")

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    names: dict[str, object] = {"raise_exception": _refuse, "strftime_now": _format_now}
    for name, token in config.items():
        if name.endswith("_token") and isinstance(token, str | dict):
            names[name] = token["content"] if isinstance(token, dict) else token
    return environment.from_string(source, globals=names)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
