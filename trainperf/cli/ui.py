"""`trainperf ui`."""

import argparse
import contextlib

from trainperf.errors import ConfigError, did_you_mean
from trainperf.tracking.store import resolve_uri
from trainperf.tracking.ui import serve

_KEYS = ("experiment", "tracking_uri")


def split_keys(words: list[str], *more_keys: str) -> tuple[dict[str, str], list[str]]:
    """The values of `experiment=`, `tracking_uri=` and `more_keys`, and the other words."""
    given, others = {}, []
    for word in words:
        key, _, value = word.partition("=")
        if value and key in (*_KEYS, *more_keys):
            given[key] = value
        else:
            others.append(word)
    return given, others


def main(arguments: argparse.Namespace) -> int:
    given, names = split_keys(arguments.overrides)
    for word in names:
        if "=" in word or len(names) > 1:
            raise ConfigError(
                f"`trainperf ui` takes experiment= and tracking_uri=.{did_you_mean(word.partition('=')[0], _KEYS)}"
            )
    experiment = given.get("experiment", next(iter(names), None))
    with contextlib.suppress(KeyboardInterrupt):
        serve(resolve_uri(given.get("tracking_uri")), experiment, arguments.port)
    return 0
