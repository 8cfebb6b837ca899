"""Errors that are shown without a traceback, because their message says all that the user needs."""

import difflib
from collections.abc import Iterable, Mapping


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
    """A task has used up its share of the time budget."""


class NoEffect(Exception):
    """A technique would change nothing for this model or data. Training goes on without it."""


class RunAgain(Exception):
    """A technique has switched itself off in the middle of a batch, which the guard then runs again."""


def describe_error(error: BaseException) -> str:
    """One line, to end a sentence with. Our own errors need no type in front."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return line if isinstance(error, ConfigError) else f"{type(error).__name__}: {line}"


def error_at(places: Mapping[str, str], key: str, message: object) -> ConfigError:
    """An error about a key. It starts with the key's file and line, if `places` has them."""
    return ConfigError(f"{places[key]}: {message}" if key in places else str(message))


def did_you_mean(word: object, valid: Iterable[str]) -> str:
    """A sentence that suggests the nearest valid word, or nothing when none is near."""
    near = difflib.get_close_matches(str(word).lower(), list(valid), n=1, cutoff=0.5)
    return f" Did you mean {near[0]}?" if near else ""
