"""`trainperf run`: one trial, or a sweep."""

import argparse
import os
from pathlib import Path

from trainperf.analysis.grouping import compare_runs
from trainperf.analysis.scaling import scaling_efficiency
from trainperf.api import publish_report
from trainperf.cli.plugins import Objective, sweep_with_plugins
from trainperf.config.compose import Composer, HydraJob
from trainperf.errors import ConfigError
from trainperf.records import metrics
from trainperf.records.trial import Result
from trainperf.report.html import REPORT_FILE
from trainperf.report.sweep import one_line, print_sweep
from trainperf.report.terminal import Display, console
from trainperf.supervisor.session import Session
from trainperf.tracking.history import write_results
from trainperf.tracking.secrets import hide


def main(arguments: argparse.Namespace, composer: Composer, jobs: list[HydraJob]) -> int:
    first = jobs[0]
    if any(job.trial.options.tracking_uri != first.trial.options.tracking_uri for job in jobs):
        raise ConfigError("tracking_uri cannot be swept: a sweep is compared in one store.")
    objective = Objective.of(composer, first.trial) if composer.has_sweeper else None
    planned = composer.hydra_config.sweeper.get("n_trials", 0) if objective else len(jobs)
    results: list[Result] = []
    swept: list[dict[str, str]] = []
    stopped = False
    try:
        # A launcher's jobs open their own sessions. This one creates the MLflow store first, or they would race to.
        with Display(planned) as display, Session.like(first.trial, display, first.is_first_node) as session:
            session.results = results
            if composer.has_launcher:
                display.say(f"Handing the trials to {composer.hydra_config.launcher._target_.rpartition('.')[2]}.")
            if composer.has_sweeper or composer.has_launcher:
                sweep_with_plugins(composer, session, display, objective, swept)
            else:
                swept += [hide(job.varied) for job in jobs]
                for job in jobs:
                    display.trial_done(one_line(session.run(job.trial, job.label)))
            _write_report(session, results)
    except KeyboardInterrupt:
        stopped = True
    finally:
        try:
            if arguments.json and (results or stopped):
                write_results(Path(arguments.json), results)
        finally:
            if results:
                print_sweep(console(), results, swept)
    if objective and (best := objective.best(results)):
        console().print(best, soft_wrap=True)
    if stopped:
        done = sum(result.status != "interrupted" for result in results)
        advice = "" if objective else " To continue, add resume=true to the command."
        console().print(f"Stopped after {done} of {planned or 'the'} trials.{advice}")
    elif results and first.is_first_node:
        if (report := Path(results[-1].folder or "", REPORT_FILE)).exists():
            console().print(f"Report: {os.path.relpath(report)}", soft_wrap=True)
        console().print("Next: `trainperf ui` shows the runs in MLflow, and `trainperf bench` gives intervals.")
    statuses = {result.status for result in results}
    return int(stopped or "ok" not in statuses or bool(statuses & {"crashed", "timeout"}))


def _write_report(session: Session, results: list[Result]) -> None:
    if len(results) < 2 or not session.first_node or all(result.status != "ok" for result in results):
        return
    for result in results:
        if (efficiency := scaling_efficiency(result, results)) is not None:
            session.add_metrics(result, {metrics.SCALING_EFFICIENCY: efficiency})
    publish_report(session, compare_runs([("", results)], kind="sweep"), results)
