"""Stored runs for `compare`: those in MLflow, and the file that `trainperf run --json` writes."""

import contextlib
import dataclasses
import json
import re
import warnings
from pathlib import Path

from trainperf._utils.files import read_json, write_atomically
from trainperf.errors import ConfigError, did_you_mean
from trainperf.records.project_output import without_project_output
from trainperf.records.serialization import SCHEMA
from trainperf.records.trial import Result
from trainperf.tracking import store
from trainperf.tracking.mlflow_format import FORMAT_TAG, TASK_TAG, from_run
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import hide_asked, write_private
from trainperf.tracking.uploads import deliver_abandoned

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_PAGE = 1000
# The name of the source that run ids form together.
BY_RUN_ID = ""


def is_file(name: str) -> bool:
    return name.endswith(".json") and Path(name).is_file()


def tracker_for(names: list[str], tracking_uri: str | None) -> Tracker | None:
    """None if every source is a file, so that no store is needed."""
    if all(map(is_file, names)):
        return None
    try:
        tracker = Tracker(store.resolve_uri(tracking_uri), create=False, warn=warnings.warn)
    except ConfigError:
        for name in (name for name in names if name.endswith(".json") and not is_file(name)):
            raise ConfigError(f"There is no file {name}.") from None
        raise
    deliver_abandoned(tracker)
    return tracker


def load_sources(names: list[str], tracker: Tracker | None) -> list[tuple[str, list[Result]]]:
    """The runs behind each experiment, file or run id. Run ids together form one source, so that seeds are pooled."""
    sources: dict[str, list[Result]] = {}
    for name in names:
        if is_file(name):
            sources[name] = _from_file(Path(name))
        elif tracker and _RUN_ID.fullmatch(name):
            sources.setdefault(BY_RUN_ID, []).append(_one_run(tracker, name))
        elif tracker:
            sources[name] = _experiment(tracker, name)
    sources = {name: [_hidden_as_today(run) for run in runs] for name, runs in sources.items()}
    if list(sources) == [BY_RUN_ID]:
        first, *rest = sources[BY_RUN_ID]
        alike = all(run.config | {"seed": 0} == first.config | {"seed": 0} for run in rest)
        if rest and alike:  # comparing a run with its own repeats only makes sense as before and after
            return [(str(first.run_id)[:8], [first]), (str(rest[0].run_id)[:8], rest)]
    return list(sources.items())


def write_results(path: Path, results: list[Result]) -> None:
    """The file of `run --json`. If it quotes the project's output, only its owner can read it."""
    content = {"schema": SCHEMA, "trials": [result.to_json() for result in results]}
    write = write_atomically if without_project_output(content) == content else write_private
    write(path, json.dumps(content, indent=2, default=str) + "\n")


def _hidden_as_today(run: Result) -> Result:
    """An earlier release hid less. What it stored must not reach a new report, nor look like another command."""
    if run.shapes:  # the release that added them already hid as much as this one
        return run
    return dataclasses.replace(run, **hide_asked({"label": run.label, "config": run.config, "inputs": run.inputs}, []))


def _from_file(path: Path) -> list[Result]:
    content = read_json(path)
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # JSON of another shape
        results = [Result.from_json(trial) for trial in content["trials"]]
        figures = [figure for result in results for figure in result.metrics.values()]
        if all(isinstance(r.config, dict) for r in results) and all(isinstance(f, int | float) for f in figures):
            return results
    raise ConfigError(f"{path} was not written by `trainperf run --json`.")


def _one_run(tracker: Tracker, run_id: str) -> Result:
    from mlflow.exceptions import MlflowException

    try:
        run = tracker.client.get_run(run_id)
    except MlflowException:
        raise ConfigError(f"There is no run {run_id} in {tracker.name}.") from None
    if FORMAT_TAG not in run.data.tags:
        raise ConfigError(f"The run {run_id} was not made by trainperf.")
    return from_run(run)


def _experiment(tracker: Tracker, name: str) -> list[Result]:
    client = tracker.client
    if (experiment := client.get_experiment_by_name(name.encode(errors="replace").decode())) is None:
        known = [other.name for other in client.search_experiments()]
        raise ConfigError(f"There is no experiment, run or file {name}.{did_you_mean(name, known)}")
    runs, token = [], None
    while True:
        page = client.search_runs([experiment.experiment_id], max_results=_PAGE, page_token=token)
        runs += [run for run in page if run.data.tags.get(TASK_TAG) == "train"]
        if not (token := page.token):
            return [from_run(run) for run in sorted(runs, key=lambda run: run.info.start_time)]
