"""Pass a trial's folder on to MLflow. Delivery can be cut off and repeated at any point, and arrives once."""

import contextlib
import dataclasses
import json
import re
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from trainperf._utils.files import digest, write_json
from trainperf._utils.values import show
from trainperf.errors import ConfigError
from trainperf.records import metrics
from trainperf.records.notes import kind_of
from trainperf.records.project_output import without_project_output
from trainperf.records.trial import RESULT_FILE, SCHEMA, Result, differing_keys, overrides
from trainperf.tracking import store
from trainperf.tracking.secrets import hide, secrets_in
from trainperf.tracking.trial_folder import RUNS_FOLDER, Spool, hide_messages, read_events, save_result
from trainperf.tracking.view import VIEW_TAG, saved_view

FORMAT_TAG = "trainperf.format"
SUMMARY_TAG = "trainperf.summary"
NOTES_TAG = "trainperf.notes"
INPUTS_TAG = "trainperf.inputs"
SHAPES_TAG = "trainperf.shapes"
EQUIVALENCE_TAG = "trainperf.equivalence"
_FOLDER_TAG, _NAME_TAG, _HOST_TAG = "trainperf.folder", "trainperf.trial", "trainperf.host"
_LABEL_TAG, _TASK_TAG = "trainperf.label_digest", "trainperf.task"
_STATES = {"ok": "FINISHED", "interrupted": "KILLED"}
_REFUSALS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE")
# MLflow's limits.
_MAX_METRICS, _MAX_PARAM, _MAX_TAG, _MAX_NAME = 1000, 6000, 8000, 250
_CURVE_POINTS, _MAX_NOTES = 50, 50


def mlflow_name(name: str) -> str:
    """A name that MLflow accepts and that no other name turns into: `acc@1` must not become `acc1`."""
    name = re.sub(r"[^\w./: -]|(?<![^/])\.|^/|/$|(?<=/)/", lambda m: f"_x{ord(m[0]):02x}_", name.replace("@", "_at_"))
    return name[:250]


class Tracker:
    def __init__(self, uri: str, create: bool = True, warn: Callable[[str], None] = lambda _: None) -> None:
        self.uri, self.name, self.warn = uri, hide(uri), warn
        self._warned_of_artifacts = False
        self.client = store.connect(uri, create)
        self._experiments: dict[str, str] = {}

    def experiment(self, name: str) -> str:
        if name not in self._experiments:
            self._experiments[name] = store.experiment_id(self.client, name, self.uri)
        return self._experiments[name]

    def running_here(self, experiment: str) -> list[Path]:
        """The folders of this machine's runs that MLflow shows as running."""
        runs = self.client.search_runs([self.experiment(experiment)], "attributes.status = 'RUNNING'")
        tags = [run.data.tags for run in runs]
        return [Path(tag[_FOLDER_TAG]) for tag in tags if tag.get(_HOST_TAG) == socket.gethostname()]

    def deliver(self, spool: Spool) -> None:
        """Send what is new. Once the folder has a result, that closes the run.

        It raises only if a later attempt may do better. A finished run that the store refuses costs one warning.
        """
        try:
            self._deliver(spool)
        except Exception as error:
            code = getattr(error, "error_code", None)
            if code == "RESOURCE_DOES_NOT_EXIST" and spool.run_id:  # the store was made anew
                spool.run_id, spool.sent = None, 0
                self._deliver(spool)
                return
            if not (code in _REFUSALS or isinstance(error, ConfigError)) or not (result := spool.result()):
                raise
            with contextlib.suppress(Exception):
                self.client.set_terminated(spool.run_id, _STATES.get(result.status, "FAILED"))
            problem = store.describe(error, self.uri).rstrip(".")
            self.warn(f"MLflow refuses the run {result.label}: {problem}. Its result stays in {spool.folder}.")

    def _deliver(self, spool: Spool) -> None:
        if spool.run_id is None:
            self._create(spool)
        assert spool.run_id
        points: list[tuple[str, float, float, int]] = []
        end = spool.sent
        for event, end in read_events(spool.folder, spool.sent):  # noqa: B007
            points += [(key, value, event["time"], event["samples"]) for key, value in event.get("metrics", {}).items()]
        # MLflow ignores a point that it already has, so sending one twice does no harm.
        self._log_metrics(spool.run_id, points)
        if end != spool.sent:
            spool.sent = end
            spool.save()
        if result := spool.result():
            self._close(spool, result)

    def add_metrics(self, result: Result, figures: dict[str, float]) -> None:
        step = int(result.metrics.get(metrics.TRAIN_SAMPLES, 0))
        self._log_metrics(result.run_id or "", [(key, value, time.time(), step) for key, value in figures.items()])
        if result.logs_percent:  # a reader must not scale it again
            self.client.set_tag(result.run_id, SUMMARY_TAG, _summary(result)[:_MAX_TAG])

    def attach(self, run_id: str, path: Path) -> None:
        """Upload a file, or those in a folder. Artifacts live apart from the runs, and their failure costs no run."""
        try:
            (self.client.log_artifacts if path.is_dir() else self.client.log_artifact)(run_id, str(path))
        except Exception as error:
            problem = store.describe(error, self.uri).rstrip(".")
            self.client.set_tag(run_id, "artifacts", f"not uploaded: {problem}")  # raises if all the store is down
            if not self._warned_of_artifacts:
                self.warn(f"Cannot upload artifacts to MLflow: {problem}. They stay in {RUNS_FOLDER}/.")
            self._warned_of_artifacts = True

    def _create(self, spool: Spool) -> None:
        from mlflow.entities import Param

        experiment, name = self.experiment(spool.experiment), spool.folder.name
        earlier = self.client.search_runs([experiment], f"tags.`{_NAME_TAG}` = '{name}'") if spool.creating else []
        spool.creating = True
        spool.save()
        tags = spool.tags | {FORMAT_TAG: str(SCHEMA), "status": "running"}
        tags |= {_NAME_TAG: name, _FOLDER_TAG: str(spool.folder), _HOST_TAG: socket.gethostname()}
        params = {mlflow_name(key): _storable(show(value))[:_MAX_PARAM] for key, value in spool.asked["config"].items()}
        if earlier:
            run = earlier[0]
        else:
            run_name = self._run_name(experiment, spool, params)
            tags[_LABEL_TAG] = digest(spool.asked["label"])
            tags = {key: _storable(value) for key, value in tags.items()}
            run = self.client.create_run(experiment, int(1000 * spool.started), tags, _storable(run_name)[:_MAX_NAME])
        self.client.log_batch(run.info.run_id, params=[Param(key, value) for key, value in params.items()])
        spool.run_id = run.info.run_id
        spool.save()

    def _run_name(self, experiment: str, spool: Spool, params: dict[str, str]) -> str:
        """Its label, after what sets it apart from the first run of that label. MLflow shows only a name's start."""
        label, task = spool.asked["label"], spool.tags.get(_TASK_TAG)
        same_label = f"tags.`{_LABEL_TAG}` = '{digest(label)}'"
        namesakes = self.client.search_runs([experiment], same_label, max_results=20, order_by=["start_time ASC"])
        if namesakes and namesakes[0].data.tags.get(_TASK_TAG) != task:
            label = f"{task}: {label}"
        first = next((run.data for run in namesakes if run.data.tags.get(_TASK_TAG) == task), None)
        if first is None:
            return label
        apart = {key: params[key] for key in differing_keys([first.params, params]) if key in params}
        before = Result(status="", inputs=json.loads(first.tags.get(INPUTS_TAG, "{}")))
        now = Result(status="", inputs=spool.asked.get("inputs", {}))
        apart |= {kind: digest(now.inputs[kind])[:4] for kind in now.inputs if now.changed_inputs(before, kind)}
        return f"{overrides(apart)[: _MAX_NAME // 2]} {label}".strip()

    def _close(self, spool: Spool, result: Result) -> None:
        from mlflow.entities import Param, RunTag

        run_id, result_file = spool.run_id or "", spool.folder / RESULT_FILE
        if result.run_id != run_id:
            result.run_id = run_id
            save_result(result)
        # An earlier release may have written the result, and hidden less.
        result = dataclasses.replace(hide_messages(result, secrets_in({})), **spool.asked)
        result = without_project_output(result)
        events = [event for event, _ in read_events(spool.folder, 0) if "metrics" in event]
        last = {key: value for event in events for key, value in event["metrics"].items()}
        step, ended = (events[-1]["samples"], events[-1]["time"]) if events else (0, spool.started)
        # At the last step and later than its other points, so that these are what MLflow's table shows.
        final = [(key, value, ended + 0.002, step) for key, value in result.metrics.items() if last.get(key) != value]
        self._log_metrics(run_id, final)
        tags = {"status": result.status, "reason": result.reason, "notes": " ".join(result.notes)}
        tags |= {"no_effect": "; ".join(f"{key}: {why}" for key, why in result.no_effect.items())}
        if result.equivalence:
            tags |= {"equivalence": result.equivalence.verdict}
            tags |= {EQUIVALENCE_TAG: json.dumps(result.equivalence.to_json())}
        tags |= {SUMMARY_TAG: _summary(result), NOTES_TAG: _notes(result)}
        if result.shapes:
            tags[SHAPES_TAG] = json.dumps(result.shapes.to_json())
        if len(inputs := json.dumps(result.inputs)) <= _MAX_TAG:
            tags[INPUTS_TAG] = inputs
        self.client.log_batch(
            run_id,
            params=[Param(f"applied.{key}", show(value)) for key, value in result.applied.items()],
            tags=[RunTag(key, _storable(value)[:_MAX_TAG]) for key, value in tags.items() if value],
        )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.yaml").write_text(yaml.safe_dump(_nested(result.config), sort_keys=False))
            write_json(Path(folder, RESULT_FILE), result.to_json())
            self.attach(run_id, Path(folder))
        self._save_view(spool.experiment, result)
        self.client.set_terminated(
            run_id, _STATES.get(result.status, "FAILED"), int(1000 * result_file.stat().st_mtime)
        )

    def _save_view(self, experiment: str, result: Result) -> None:
        experiment_id = self.experiment(experiment)
        if result.metric or VIEW_TAG not in self.client.get_experiment(experiment_id).tags:
            self.client.set_experiment_tag(
                experiment_id, VIEW_TAG, saved_view(mlflow_name(result.metric or metrics.VAL_ACCURACY))
            )

    def _log_metrics(self, run_id: str, points: list[tuple[str, float, float, int]]) -> None:
        from mlflow.entities import Metric

        batch = [Metric(mlflow_name(key), value, int(1000 * when), step) for key, value, when, step in points]
        for start in range(0, len(batch), _MAX_METRICS):
            self.client.log_batch(run_id, metrics=batch[start : start + _MAX_METRICS])


def _storable(text: str) -> str:
    """A file's name need not be valid Unicode, and no store takes text that is not."""
    return text.encode(errors="backslashreplace").decode()


def _summary(result: Result) -> str:
    """What `compare` needs beyond params and metrics, so that it does not fetch an artifact for every run."""
    every = max(1, -(-len(result.curve) // _CURVE_POINTS))
    summary: dict[str, Any] = {"metric": result.metric, "goal": result.goal, "curve": result.curve[::-every][::-1]}
    summary["logs_percent"] = result.logs_percent
    return json.dumps(
        summary | {"no_effect": result.no_effect, "given": result.given, "seed_digest": result.seed_digest}
    )


def _notes(result: Result) -> str:
    """Each note's kind and text, as JSON. The longest texts are cut to fit a tag; result.json has them whole."""
    notes = [[kind_of(note).value, str(note)] for note in result.notes[:_MAX_NOTES]]
    while len(text := json.dumps(notes)) > _MAX_TAG:
        longest = max(notes, key=lambda note: len(note[1]))
        longest[1] = longest[1][: len(longest[1]) // 2] + "..."
    return text


def _nested(config: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in config.items():
        *groups, last = f"{key}.name".split(".") if key in ("recipe", "data") else key.split(".")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[last] = value
    return tree
