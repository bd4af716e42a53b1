"""Strict JSON objects. An option that we lack is refused, unless it asks for nothing."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from batchline.serving.errors import ApiError

Neutral = Mapping[str, tuple[JsonValue, ...]]  # for each option, the values that ask for nothing

Item = TypeVar("Item")
# An error for each of 200,000 bad items would take seconds and a gigabyte.
Items = Annotated[list[Item], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    NEUTRAL: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _supported_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        supported = {}
        for name, value in given.items():
            neutral = cls.NEUTRAL.get(name, ())
            if any(_same(value, each) for each in neutral):
                continue
            if name not in known:
                raise _unsupported(name, neutral)
            supported[name] = value
        return supported


def first_problem(error: ValidationError) -> ApiError:
    """Of a union's members, the one that matched furthest has the most to say."""
    problem = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    # pydantic also names the members of a union, such as `str` and `list[int]`.
    parts = [str(part) for part in problem["loc"] if "[" not in str(part) and part != "str"]
    if problem["type"] == "unsupported":
        parts.append(problem["ctx"]["name"])
    path = ".".join(parts)
    return ApiError(400, f"{path}: {problem['msg']}", param=path)


def _same(value: JsonValue, neutral: JsonValue) -> bool:
    """0 is not false: `logprobs: 0` asks for them."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)


def _unsupported(name: str, neutral: tuple[JsonValue, ...]) -> PydanticCustomError:
    exception = f", other than as {' or '.join(map(json.dumps, neutral))}" if neutral else ""
    return PydanticCustomError(
        "unsupported",
        "this option is not supported{exception}",
        {"name": name.encode(errors="replace").decode(), "exception": exception},
    )
