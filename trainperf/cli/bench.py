"""`trainperf bench`."""

import argparse
from dataclasses import replace

from trainperf.api import bench_trials
from trainperf.cli.compare import show_comparison
from trainperf.config.compose import Composer, Point
from trainperf.settings import Settings

# What a lone configuration's baseline keeps: these say what is trained and where, and not how.
_KEPT = ("batch_size", "accelerator", "devices", "num_nodes")


def bench(arguments: argparse.Namespace, composer: Composer, points: list[Point]) -> int:
    trials, names = [point.trial for point in points], [point.label for point in points]
    given = trials[0].settings.given()
    if len(trials) == 1 and given.keys() - _KEPT:
        plain = Settings(**{key: value for key, value in given.items() if key in _KEPT})
        trials = [replace(trials[0], settings=plain), *trials]
        names = ["as it is" if composer.command else "defaults", *names]
    comparison, stopped = bench_trials(trials, names)
    show_comparison(comparison, arguments)
    statuses = [row.status for row in comparison.rows]
    return int(stopped or statuses[0] != "ok" or bool({"crashed", "timeout"} & set(statuses)))
