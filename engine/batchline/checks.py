"""Checks on settings, whose errors name the setting."""

import math
from collections.abc import Collection


class SettingError(ValueError):
    """A setting or input that the user can correct. Commands print it without a traceback."""


def require_integer(name: str, value: object, least: float = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        bound = f" from {least}" if least > -math.inf else ""
        raise SettingError(
            f"{name} must be an integer{bound}{', or null' if optional else ''}; got {value!r}"
        )


def require_number(
    name: str, value: object, least: float, most: float = math.inf, *, above: bool = False
) -> None:
    """`above` leaves `least` itself out."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (
        is_number and least <= value <= most and value < math.inf and not (above and value == least)
    ):  # type: ignore[operator]
        bounds = f"{'above' if above else 'from'} {least}" + (
            f", at most {most}" if most < math.inf else ""
        )
        raise SettingError(f"{name} must be a number {bounds}; got {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_flags(owner: object, *names: str) -> None:
    for name in names:
        if not isinstance(value := getattr(owner, name), bool):
            raise SettingError(f"{name} must be true or false; got {value!r}")
