"""Upload a trial's folder to MLflow. An upload can be interrupted and repeated at any point without duplicates."""

import contextlib
import dataclasses
import json
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from trainperf._utils.files import write_json
from trainperf._utils.fingerprint import digest
from trainperf.errors import ConfigError
from trainperf.records import metrics
from trainperf.records.project_output import without_project_output
from trainperf.records.serialization import SCHEMA
from trainperf.records.trial import RESULT_FILE, Result, differing_keys, overrides
from trainperf.tracking import store
from trainperf.tracking.mlflow_format import (
    FORMAT_TAG,
    INPUTS_TAG,
    MAX_NAME,
    TASK_TAG,
    as_params,
    as_tags,
    mlflow_name,
    summary_tag,
    valid_unicode,
)
from trainperf.tracking.secrets import hide_named, secrets_in
from trainperf.tracking.trial_folder import RUNS_FOLDER, TrialFolder, hide_messages, read_events, save_result
from trainperf.tracking.view import MAX_QUALITIES, VIEW_TAG, qualities_in, saved_view

_FOLDER_TAG, _NAME_TAG, _HOST_TAG = "trainperf.folder", "trainperf.trial", "trainperf.host"
_LABEL_TAG = "trainperf.label_digest"
_STATES = {"ok": "FINISHED", "interrupted": "KILLED"}
# Errors that a retry cannot cure.
_REFUSALS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE")
_MAX_METRICS_IN_BATCH = 1000


class Tracker:
    def __init__(self, uri: str, create: bool = True, warn: Callable[[str], None] = lambda _: None) -> None:
        self.uri, self.name, self.warn = uri, hide_named(uri), warn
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

    def deliver(self, folder: TrialFolder) -> None:
        """Upload what is new, and close the run if the folder has a result.

        Raises only if a retry may succeed. If the store rejects a finished run for good, it warns instead.
        """
        try:
            self._deliver(folder)
        except Exception as error:
            code = getattr(error, "error_code", None)
            if code == "RESOURCE_DOES_NOT_EXIST" and folder.run_id:  # the store was deleted and created again
                folder.run_id, folder.sent = None, 0
                self._deliver(folder)
                return
            if not (code in _REFUSALS or isinstance(error, ConfigError)) or not (result := folder.result()):
                raise
            with contextlib.suppress(Exception):
                self.client.set_terminated(folder.run_id, _STATES.get(result.status, "FAILED"))
            problem = store.describe(error, self.uri).rstrip(".")
            self.warn(f"MLflow refuses the run {result.label}: {problem}. Its result stays in {folder.path}.")

    def _deliver(self, folder: TrialFolder) -> None:
        if folder.run_id is None:
            self._create(folder)
        assert folder.run_id
        points: list[tuple[str, float, float, int]] = []
        end = folder.sent
        for event, end in read_events(folder.path, folder.sent):  # noqa: B007
            points += [(key, value, event["time"], event["samples"]) for key, value in event.get("metrics", {}).items()]
        # MLflow ignores a point that it already has, so sending one twice does no harm.
        self._log_metrics(folder.run_id, points)
        if end != folder.sent:
            folder.sent = end
            folder.save()
        if result := folder.result():
            self._close(folder, result)

    def add_metrics(self, result: Result, figures: dict[str, float]) -> None:
        step = int(result.metrics.get(metrics.TRAIN_SAMPLES, 0))
        self._log_metrics(result.run_id or "", [(key, value, time.time(), step) for key, value in figures.items()])
        if result.logs_percent:  # so that a reader does not rescale the accuracy again
            self._log(result.run_id or "", tags=summary_tag(result))

    def attach(self, run_id: str, path: Path) -> None:
        """Upload a file, or a folder's files. The artifact store can fail on its own, which only warns."""
        try:
            (self.client.log_artifacts if path.is_dir() else self.client.log_artifact)(run_id, str(path))
        except Exception as error:
            problem = store.describe(error, self.uri).rstrip(".")
            self.client.set_tag(run_id, "artifacts", f"not uploaded: {problem}")  # raises if the whole store is down
            if not self._warned_of_artifacts:
                self.warn(f"Cannot upload artifacts to MLflow: {problem}. They stay in {RUNS_FOLDER}/.")
            self._warned_of_artifacts = True

    def _create(self, folder: TrialFolder) -> None:
        experiment, name = self.experiment(folder.experiment), folder.path.name
        earlier = self.client.search_runs([experiment], f"tags.`{_NAME_TAG}` = '{name}'") if folder.creating else []
        folder.creating = True
        folder.save()
        tags = folder.tags | {FORMAT_TAG: str(SCHEMA), "status": "running"}
        tags |= {_NAME_TAG: name, _FOLDER_TAG: str(folder.path), _HOST_TAG: socket.gethostname()}
        params = as_params(folder.asked["config"])
        if earlier:
            run = earlier[0]
        else:
            run_name = self._run_name(experiment, folder, params)
            tags[_LABEL_TAG] = digest(folder.asked["label"])
            tags = {key: valid_unicode(value) for key, value in tags.items()}
            run = self.client.create_run(
                experiment, int(1000 * folder.started), tags, valid_unicode(run_name)[:MAX_NAME]
            )
        self._log(run.info.run_id, params=params)
        folder.run_id = run.info.run_id
        folder.save()

    def _run_name(self, experiment: str, folder: TrialFolder, params: dict[str, str]) -> str:
        """The label, prefixed with what differs from the first run of that label: MLflow truncates long names."""
        label, task = folder.asked["label"], folder.tags.get(TASK_TAG)
        same_label = f"tags.`{_LABEL_TAG}` = '{digest(label)}'"
        same_label_runs = self.client.search_runs([experiment], same_label, max_results=50, order_by=["start_time ASC"])
        if same_label_runs and same_label_runs[0].data.tags.get(TASK_TAG) != task:
            label = f"{task}: {label}"
        earlier = [run.data for run in same_label_runs if run.data.tags.get(TASK_TAG) == task]
        recipe = params.get("recipe")
        if earlier and recipe not in (earlier[0].params.get("recipe"), "command", "custom"):
            # Another recipe differs in most keys. Its name says as much, and leaves room for the label.
            label, earlier = f"{recipe} {label}", [run for run in earlier if run.params.get("recipe") == recipe]
        first = next(iter(earlier), None)
        if first is None:
            return label
        differing = {key: params[key] for key in differing_keys([first.params, params]) if key in params}
        before = Result(status="", inputs=json.loads(first.tags.get(INPUTS_TAG, "{}")))
        now = Result(status="", inputs=folder.asked.get("inputs", {}))
        differing |= {kind: digest(now.inputs[kind])[:4] for kind in now.inputs if now.changed_inputs(before, kind)}
        return f"{overrides(differing)[: MAX_NAME // 2]} {label}".strip()

    def _close(self, folder: TrialFolder, result: Result) -> None:
        run_id, result_file = folder.run_id or "", folder.path / RESULT_FILE
        if result.run_id != run_id:
            result.run_id = run_id
            save_result(result)
        # An earlier release may have written the result, and hidden less.
        result = dataclasses.replace(hide_messages(result, secrets_in({})), **folder.asked)
        result = without_project_output(result)
        events = [event for event, _ in read_events(folder.path, 0) if "metrics" in event]
        last = {key: value for event in events for key, value in event["metrics"].items()}
        step, ended = (events[-1]["samples"], events[-1]["time"]) if events else (0, folder.started)
        # At the last step and later than its other points, so that these are what MLflow's table shows.
        final = [(key, value, ended + 0.002, step) for key, value in result.metrics.items() if last.get(key) != value]
        self._log_metrics(run_id, final)
        self._log(run_id, params=as_params(result.applied, "applied."), tags=as_tags(result))
        with tempfile.TemporaryDirectory() as artifacts:
            Path(artifacts, "config.yaml").write_text(yaml.safe_dump(_nested(result.config), sort_keys=False))
            write_json(Path(artifacts, RESULT_FILE), result.to_json())
            self.attach(run_id, Path(artifacts))
        self._save_view(folder.experiment, result)
        self.client.set_terminated(
            run_id, _STATES.get(result.status, "FAILED"), int(1000 * result_file.stat().st_mtime)
        )

    def _save_view(self, experiment: str, result: Result) -> None:
        experiment_id = self.experiment(experiment)
        view = self.client.get_experiment(experiment_id).tags.get(VIEW_TAG)
        if result.metric or not view:
            qualities = dict.fromkeys([*qualities_in(view), *([mlflow_name(result.metric)] if result.metric else [])])
            self.client.set_experiment_tag(experiment_id, VIEW_TAG, saved_view(list(qualities)[-MAX_QUALITIES:]))

    def _log(self, run_id: str, params: dict[str, str] | None = None, tags: dict[str, str] | None = None) -> None:
        from mlflow.entities import Param, RunTag

        self.client.log_batch(
            run_id,
            params=[Param(key, value) for key, value in (params or {}).items()],
            tags=[RunTag(key, value) for key, value in (tags or {}).items()],
        )

    def _log_metrics(self, run_id: str, points: list[tuple[str, float, float, int]]) -> None:
        from mlflow.entities import Metric

        batch = [Metric(mlflow_name(key), value, int(1000 * when), step) for key, value, when, step in points]
        for start in range(0, len(batch), _MAX_METRICS_IN_BATCH):
            self.client.log_batch(run_id, metrics=batch[start : start + _MAX_METRICS_IN_BATCH])


def _nested(config: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in config.items():
        *groups, last = (
            f"{key}.name".split(".") if key in ("recipe", "data", "optimizer", "scheduler") else key.split(".")
        )
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[last] = value
    return tree
