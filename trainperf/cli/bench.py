"""`trainperf bench`."""

import argparse
from dataclasses import replace

from trainperf.api import bench_trials
from trainperf.cli.compare import show_comparison
from trainperf.config.compose import Composer, HydraJob
from trainperf.settings import Settings

# A single configuration is timed against the defaults. Those keep these keys, which say what is trained and where.
_BASELINE_KEYS = ("batch_size", "accelerator", "devices", "num_nodes")


def main(arguments: argparse.Namespace, composer: Composer, jobs: list[HydraJob]) -> int:
    trials, names = [job.trial for job in jobs], [job.label for job in jobs]
    given = trials[0].settings.given()
    if len(trials) == 1 and given.keys() - _BASELINE_KEYS:
        baseline = Settings(**{key: value for key, value in given.items() if key in _BASELINE_KEYS})
        trials = [replace(trials[0], settings=baseline), *trials]
        names = ["as it is" if composer.command else "defaults", *names]
    comparison, stopped = bench_trials(trials, names)
    show_comparison(comparison, arguments)
    statuses = [row.status for row in comparison.rows]
    return int(stopped or statuses[0] != "ok" or bool({"crashed", "timeout"} & set(statuses)))
