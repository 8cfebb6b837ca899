"""The commands as Python functions. The command line is a thin layer over them."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainperf._utils import pauses, values
from trainperf._utils.files import replacing, write_atomically, write_json
from trainperf.analysis.comparison import Comparison
from trainperf.analysis.diagnose import Diagnosis
from trainperf.analysis.grouping import compare_runs
from trainperf.analysis.tuning import Tuning
from trainperf.commands.bench import bench_candidates
from trainperf.commands.diagnose import diagnose_trial
from trainperf.commands.tune.tuner import check_request, tune_trial
from trainperf.errors import TrainperfError
from trainperf.records import nodes
from trainperf.records.trial import Options, Result, Trial, labels, trial_labels
from trainperf.report.comparison import write_comparison
from trainperf.report.diagnosis import write_diagnosis
from trainperf.report.html import REPORT_FILE
from trainperf.report.terminal import Display
from trainperf.report.tuning import as_settings_file, write_tuning
from trainperf.settings import Settings, parse_setting
from trainperf.supervisor import cluster
from trainperf.supervisor.candidate import Candidate
from trainperf.supervisor.pickling import recipe_for
from trainperf.supervisor.session import Session
from trainperf.tracking import history, store
from trainperf.tracking.trial_folder import RUNS_FOLDER, new_folder

BuildFunction = Callable[..., Any] | str
SettingsOrPath = Settings | str | os.PathLike[str]
_RECIPE_KEYS = ("args", "metric", "goal", "blocks", "trainer")
_MAX_ATTACHMENTS = 20


def run(build: BuildFunction, settings: SettingsOrPath | None = None, **keys: Any) -> Result:
    """Train and validate in a process of its own, log to MLflow, and return how it went.

    `build` is a function, or `"train.py:build"`. It returns `(module, datamodule)` or
    `(module, train_loader, val_loader)`. `keys` are the config keys, such as `max_steps` and `sandbox`, and
    the recipe's `args`, `metric`, `goal`, `blocks` and `trainer`. A failed trial is a Result too: see its `status`.
    """
    trial = _make_trial(build, settings, keys)
    with Display() as display, Session.like(trial, display) as session:
        result = session.run(trial, labels([trial.config()])[0])
        if result.status != "ok":
            display.say(f"{result.status}: {result.reason}\n{result.traceback or ''}".strip())
        return result


def bench(build: BuildFunction, *settings: SettingsOrPath | Sequence[SettingsOrPath], **keys: Any) -> Comparison:
    """Time each of the settings against the first, or a single one against the defaults. `keys` are as for `run`."""
    listed = [item for given in settings for item in (given if isinstance(given, list | tuple) else [given])]
    trials = [_make_trial(build, item, keys) for item in (listed if len(listed) > 1 else [Settings(), *listed])]
    return bench_trials(trials, trial_labels(trials))[0]


def compare(
    *sources: str | Result | Sequence[str | Result],
    tracking_uri: str | None = None,
    baseline: str | None = None,
    target: float | None = None,
    fail_if_slower: str | float | None = None,
    fail_if_larger: str | float | None = None,
    fail_if_worse: str | float | None = None,
    report: str | None = None,
    goal: str | None = None,
) -> Comparison:
    """Compare experiments, run ids, files from `run --json`, or Results. Gates that fail are listed in `failures`.

    Among run ids, the first is the baseline. `goal` is `min` or `max`, for a metric with no known direction.
    """
    listed = [item for given in sources for item in ([given] if isinstance(given, str | Result) else given)]
    results = [item for item in listed if isinstance(item, Result)]
    names = [item for item in listed if isinstance(item, str)] if listed else [Options().experiment]
    gates = {"slower": fail_if_slower, "larger": fail_if_larger, "worse": fail_if_worse}
    limits = {
        name: values.parse_value(f"fail-if-{name}", x, values.fraction) for name, x in gates.items() if x is not None
    }
    goal = values.parse_value("recipe.goal", goal, values.optional(values.choice("max", "min")))
    with store.mlflow_environment():
        tracker = history.tracker_for(names, tracking_uri)
        runs = history.load_sources(names, tracker)
        if runs and runs[0][0] == history.BY_RUN_ID and (first := runs[0][1][0]).status == "ok":
            baseline = baseline or first.run_id
        comparison = compare_runs([*runs, ("", results)] if results else runs, baseline, target, limits, goal)
        try:
            path = Path(report or new_folder(Path(RUNS_FOLDER), "compare-") / "comparison.html")
            write_comparison(path, comparison)
        except TrainperfError as error:
            if report:
                raise
            comparison.notes.append(f"No report was written. {error}")
        if tracker and comparison.report and comparison.rows[0].run_ids:
            with contextlib.suppress(Exception):  # comparing must work on a read-only store
                tracker.attach(comparison.rows[0].run_ids[0], path)
    return comparison


def diagnose(build: BuildFunction, settings: SettingsOrPath | None = None, **keys: Any) -> Diagnosis:
    """Find what limits the training, and try the settings that should help. `keys` are as for `run`."""
    return diagnose_one(_make_trial(build, settings, keys))


def tune(
    build: BuildFunction,
    settings: SettingsOrPath | None = None,
    *,
    choices: dict[str, Any] | None = None,
    file: str | os.PathLike[str] | None = "tuned.yaml",
    **keys: Any,
) -> Tuning:
    """Search for the fastest settings that keep quality, and write them to `file`. `keys` are as for `run`.

    What `settings` gives stays fixed. `choices` fixes a setting at any value, as in `{"precision": "fp32"}`, or
    lists the values to search, the baseline's first, as in `{"workers": [2, 4, 8]}`.
    """
    trial = _make_trial(build, settings, keys)
    listed = {key: [value] for key, value in trial.settings.given().items()}
    for key, given in (choices or {}).items():
        several = given if isinstance(given, list | tuple) and given and key != "devices" else [given]
        listed[key] = list(dict.fromkeys(parse_setting(key, value) for value in several))
    trial = trial.with_settings(**{key: first for key, (first, *_) in listed.items()})
    return tune_one(trial, listed, Path(file) if file else None)


def tune_one(trial: Trial, choices: dict[str, list[Any]], file: Path | None) -> Tuning:
    check_request(trial, choices)
    with _open_session([trial]) as (session, started):
        tuning = tune_trial(session, trial, choices, started)
        # A copy goes into the trial's folder first, so that nothing is lost if `file` cannot be written.
        folder, text = Path(session.results[-1].folder or ""), as_settings_file(tuning, str(file or "tuned.yaml"))
        write_atomically(folder / "tuned.yaml", text)
        if file:
            if file.is_file():
                with replacing(kept := folder / "replaced.yaml") as copy:
                    copy.write(file.read_bytes())
                tuning.notes.append(f"The {file.name} that was here is kept as {os.path.relpath(kept)}")
            write_atomically(file, text)
            tuning.file = str(file.absolute())
        write_tuning(folder / REPORT_FILE, tuning)
        write_json(folder / "tuning.json", tuning.to_json())
        for name in (REPORT_FILE, "tuned.yaml", "tuning.json"):
            session.uploads.attach(folder / name, session.results[-2:])
        return tuning


def bench_trials(trials: list[Trial], names: list[str]) -> tuple[Comparison, bool]:
    """Also returns whether it was stopped early."""
    with _open_session(trials) as (session, started):
        comparison = bench_candidates(session, list(map(Candidate, trials, names)), started)
        publish_report(session, comparison, session.results)
        return comparison, session.stopped


def diagnose_one(trial: Trial) -> Diagnosis:
    with _open_session([trial]) as (session, started):
        diagnosis = diagnose_trial(session, trial, started)
        write_diagnosis(path := Path(session.results[0].folder or "", REPORT_FILE), diagnosis)
        for file in (path, Path(diagnosis.trace)):
            if file.exists():
                session.uploads.attach(file, session.results)
        return diagnosis


@contextlib.contextmanager
def _open_session(trials: list[Trial]) -> Iterator[tuple[Session, float]]:
    """Yields the session and the start of its time budget. Only the first node has results: the others exit here."""
    started = pauses.clock()
    with Display() as display:
        if cluster.node_count(trials) > 1 and nodes.node_rank():
            display.say(f"Node {nodes.node_rank()} follows the first node, which has the results.")
            cluster.follow(trials)
            raise SystemExit(0)
        with Session.leading(trials, display) as session:
            yield session, started


def publish_report(session: Session, comparison: Comparison, results: list[Result]) -> None:
    """Write the comparison report, and attach it to the MLflow runs."""
    write_comparison(path := Path(results[-1].folder or "", REPORT_FILE), comparison)
    session.uploads.attach(path, results[:_MAX_ATTACHMENTS])


def _make_trial(build: BuildFunction, settings: Any, keys: dict[str, Any]) -> Trial:
    recipe_keys = {key: keys[key] for key in _RECIPE_KEYS if keys.get(key) is not None}
    known = values.parsers(Options) | dict.fromkeys(_RECIPE_KEYS, str)
    options = {key: values.parse_key(key, value, known) for key, value in keys.items() if key not in _RECIPE_KEYS}
    return Trial(recipe=recipe_for(build, recipe_keys), settings=Settings.of(settings), options=Options(**options))
