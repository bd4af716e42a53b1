"""Checks on settings, whose errors name the setting."""

import math
from collections.abc import Collection
from dataclasses import fields
from typing import Any


class SettingError(ValueError):
    """A setting or input that the user can correct. Commands print it without a traceback."""


def as_plain(value: Any) -> Any:
    """A NumPy or PyTorch number or array as Python's own. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def make_fields_plain(frozen: Any) -> None:
    for field in fields(frozen):
        object.__setattr__(frozen, field.name, as_plain(getattr(frozen, field.name)))


def require_integer(name: str, value: object, least: float = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, int) and not isinstance(value, bool) and value >= least:
        return
    wanted = f"an integer from {least}" if least > -math.inf else "an integer"
    if optional:
        wanted += ", or null"
    raise SettingError(f"{name} must be {wanted}; got {value!r}")


def require_number(
    name: str,
    value: object,
    least: float,
    most: float = math.inf,
    *,
    above: bool = False,
) -> None:
    """`above` leaves `least` itself out."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        high_enough = value > least if above else value >= least
        if high_enough and value <= most and value < math.inf:
            return
    bounds = f"above {least}" if above else f"from {least}"
    if most < math.inf:
        bounds += f", at most {most}"
    raise SettingError(f"{name} must be a number {bounds}; got {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_flags(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, bool):
            raise SettingError(f"{name} must be true or false; got {value!r}")
