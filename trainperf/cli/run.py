"""`trainperf run`: one trial, or a sweep."""

import argparse
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from trainperf import metrics, nodes
from trainperf.analysis.grouping import compare_runs
from trainperf.analysis.scaling import scaling_efficiency
from trainperf.api import publish
from trainperf.cli import schema
from trainperf.cli.compose import Composer, Point, resolved
from trainperf.errors import ConfigError
from trainperf.files import write_json
from trainperf.report.html import REPORT_FILE
from trainperf.report.sweep import one_line, print_sweep
from trainperf.report.terminal import Display, console
from trainperf.supervisor.session import Session
from trainperf.tracking.secrets import hide
from trainperf.trial import SCHEMA, Result, Trial, labels, overrides


def label_of(point: Point) -> str:
    return overrides(hide(point.varied)) or labels([point.trial.config()])[0]


def is_first_node(trial: Trial) -> bool:
    return trial.settings.num_nodes == 1 or nodes.node_rank() == 0


def run(arguments: argparse.Namespace, composer: Composer, points: list[Point]) -> int:
    first = points[0].trial
    if any(point.trial.options.tracking_uri != first.options.tracking_uri for point in points):
        raise ConfigError("tracking_uri cannot be swept: a sweep is compared in one store.")
    results: list[Result] = []
    stopped = False
    try:
        if "BasicLauncher" in composer.launcher:
            _run_here(points, results)
        else:
            results += _run_through_launcher(composer, points)
    except KeyboardInterrupt:
        stopped = True
    finally:
        if arguments.json and (results or stopped):
            write_json(Path(arguments.json), {"schema": SCHEMA, "trials": [result.to_json() for result in results]})
        if results:
            print_sweep(console(), results, [hide(point.varied) for point in points])
    if stopped:
        done = sum(result.status != "interrupted" for result in results)
        console().print(f"Stopped after {done} of {len(points)} trials. To carry on, add resume=true to the command.")
    elif is_first_node(first):
        if (report := Path(results[-1].folder or "", REPORT_FILE)).exists():
            console().print(f"Report: {os.path.relpath(report)}", soft_wrap=True)
        console().print("Next: `trainperf ui` shows the runs in MLflow, and `trainperf bench` gives intervals.")
    statuses = {result.status for result in results}
    return int(stopped or "ok" not in statuses or bool(statuses & {"crashed", "timeout"}))


def _run_here(points: list[Point], results: list[Result]) -> None:
    first = points[0].trial
    with Display(len(points)) as display, Session.like(first, display, is_first_node(first)) as session:
        session.results = results
        for point in points:
            display.trial_done(one_line(session.run(point.trial, label_of(point))))
        _conclude(session, results)


def _conclude(session: Session, results: list[Result]) -> None:
    if len(results) < 2 or not session.first_node or all(result.status != "ok" for result in results):
        return
    for result in results:
        if (efficiency := scaling_efficiency(result, results)) is not None:
            session.add_metrics(result, {metrics.SCALING_EFFICIENCY: efficiency})
    publish(session, replace(compare_runs([("", results)]), kind="sweep"), results)


def _run_through_launcher(composer: Composer, points: list[Point]) -> list[Result]:
    """Each of the launcher's jobs supervises one trial, wherever it lands."""
    job = functools.partial(_job, os.getcwd(), composer.command, [label_of(point) for point in points])
    # The session creates the store before the jobs can race to.
    with Display() as display, Session.like(points[0].trial, display) as session:
        display.say(f"Handing {len(points)} trials to {composer.launcher.rpartition('.')[2]}.")
        returns = composer.hydra.launch(composer.name, job, composer.arguments)
        results = [Result.from_json(done.return_value) for done in returns]
        _conclude(session, results)
    return results


def _job(folder: str, command: list[str] | None, names: list[str], config: Any) -> dict[str, Any]:
    os.chdir(folder)
    trial = schema.to_trial(resolved(config, {}), command)
    with Session.like(trial, first_node=is_first_node(trial)) as session:
        return session.run(trial, names[HydraConfig.get().job.num]).to_json()
