"""The error that the commands print as one line, without a traceback."""

import numbers


class InputError(ValueError):
    """A file, an argument or a config value is wrong. The message names the place and the cause."""


class DivergedError(InputError):
    """Training's loss stopped being finite."""


class NoRoomError(InputError):
    """Memory or a disk is too small. Nothing is wrong with the data."""


def check_count(name: str, value: object, *, most: int, least: int = 1) -> int:
    """Returns `value` as an `int` if it is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise InputError(f"{name} must be between {least} and {most:,}, got {int(value):,}")
    return int(value)
