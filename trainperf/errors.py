"""Errors whose message is all that a user needs: they are shown without a traceback."""

import difflib
from collections.abc import Iterable


class TrainperfError(Exception):
    """Something outside the config stopped the work, such as a full disk."""


class ConfigError(TrainperfError, ValueError):
    """A key, value, file or argument is wrong."""


class Unsupported(ConfigError):
    """The settings are valid but cannot work on this model, data or machine."""


class Diverged(TrainperfError):
    """The loss or the weights stopped being finite."""


class OverBudget(TrainperfError):
    """Training needs more memory than `memory_budget` or the device allows."""


class OutOfTime(TrainperfError):
    """The part of a budget that the work was given has ended."""


class NoEffect(Exception):
    """Raised by a technique that would change nothing here. Training goes on without it."""


def did_you_mean(word: object, valid: Iterable[str]) -> str:
    """A sentence that suggests the nearest valid word, or nothing when none is near."""
    near = difflib.get_close_matches(str(word).lower(), list(valid), n=1, cutoff=0.5)
    return f" Did you mean {near[0]}?" if near else ""
