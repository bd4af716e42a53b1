"""Checks on settings, whose errors name the setting."""

import math
from collections.abc import Collection
from dataclasses import fields
from typing import Any


class SettingError(ValueError):
    """A setting or input that the user can correct. Commands print it without a traceback."""


def as_plain(value: Any) -> Any:
    """Convert a NumPy or PyTorch number or array to Python's own, and leave anything else."""
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def make_fields_plain(frozen: Any) -> None:
    for field in fields(frozen):
        object.__setattr__(frozen, field.name, as_plain(getattr(frozen, field.name)))


def require_integer(
    name: str,
    value: object,
    minimum: float = 1,
    maximum: float = math.inf,
    *,
    optional: bool = False,
) -> None:
    if value is None and optional:
        return
    if isinstance(value, int) and not isinstance(value, bool) and minimum <= value <= maximum:
        return
    wanted = f"an integer from {minimum}" if minimum > -math.inf else "an integer"
    if maximum < math.inf:
        wanted += f", at most {maximum}"
    if optional:
        wanted += ", or null"
    raise SettingError(f"{name} must be {wanted}; got {value!r}")


def require_number(
    name: str, value: object, minimum: float, maximum: float = math.inf, *, above: bool = False
) -> None:
    """Require a finite number within the bounds. With `above`, `minimum` itself is refused."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        high_enough = value > minimum if above else value >= minimum
        if high_enough and value <= maximum and value < math.inf:
            return
    bounds = f"above {minimum}" if above else f"from {minimum}"
    if maximum < math.inf:
        bounds += f", at most {maximum}"
    raise SettingError(f"{name} must be a number {bounds}; got {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_flags(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, bool):
            raise SettingError(f"{name} must be true or false; got {value!r}")
