"""Leaves out work that Triton's interpreter repeats or throws away. No result changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from unittest.mock import patch

from triton.runtime import interpreter


@contextmanager
def quick_launches() -> Iterator[None]:
    launch = interpreter.GridExecutor.__call__
    builder = interpreter.interpreter_builder
    # Every int32 sum is worked out again in int64, for an assertion that only `debug` evaluates.
    options = replace(builder.options, sanitize_overflow=builder.options.debug)

    def quick(executor: interpreter.GridExecutor, *args: object, **kwargs: object) -> None:
        with _patching_the_language_once():
            launch(executor, *args, **kwargs)

    with (
        patch.object(interpreter.GridExecutor, "__call__", quick),
        patch.object(builder, "options", options),
    ):
        yield


@contextmanager
def _patching_the_language_once() -> Iterator[None]:
    """The interpreter patches the language again for every device call: most of its run time."""
    patch_language = interpreter._patch_lang
    patched: dict[int, object] = {}

    def patch_once(function: FunctionType) -> object:
        module = id(function.__globals__)
        if module not in patched:
            patched[module] = patch_language(function)
        return patched[module]

    with patch.object(interpreter, "_patch_lang", patch_once):
        yield
