"""Tracking libraries that a script calls directly: they take every call, and open no run."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from trainperf.bootstrap.imports import when_imported
from trainperf.sandbox.loggers import ON_CONSTRUCTION, Sink, mute_class

# These also reach programs that the script starts.
_ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_MUTED_CLASSES = {
    "torch.utils.tensorboard": ("SummaryWriter",),
    "tensorboardX": ("SummaryWriter",),
    "comet_ml": ("Experiment", "CometExperiment", "ExistingExperiment", "OfflineExperiment"),
    "neptune": ("Run",),
    "neptune_scale": ("Run",),
    "aim": ("Run",),
    "dvclive": ("Live",),
    "wandb": ("Artifact",),
}
_DROPPED_FUNCTIONS = {
    "comet_ml": ("start", "login", "init"),
    "neptune": ("init_run", "init_model", "init_model_version", "init_project"),
    "mlflow.pytorch": ("autolog", "log_model", "log_state_dict"),
    "wandb": ("login", "log", "watch", "unwatch", "save", "finish", "alert", "define_metric", "summary", "log_artifact",
              "log_model", "link_model", "use_artifact", "mark_preempting"),
}  # fmt: skip
_MLFLOW_WRITES = ("log_", "set_", "start_", "end_", "create_", "delete_", "update_", "register_", "autolog")
# Reading from a server, such as a registered model, stays possible.
_MLFLOW_KEPT = ("set_tracking_uri", "set_registry_uri")


def mute_services() -> None:
    os.environ.update(_ENVIRONMENT)
    for module, names in _MUTED_CLASSES.items():
        when_imported(module, functools.partial(_mute_classes, names=names))
    for module, names in _DROPPED_FUNCTIONS.items():
        when_imported(module, functools.partial(_drop, names=names))
    when_imported("wandb", lambda wandb: setattr(wandb, "init", _start_wandb_run))
    when_imported("mlflow", _mute_mlflow)
    when_imported("clearml", _mute_clearml)
    when_imported("transformers.trainer", _mute_reporters)
    ON_CONSTRUCTION["WandbLogger"] = _join_wandb_run


def _mute_classes(module: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if isinstance(cls := getattr(module, name, None), type):
            mute_class(cls)


def _drop(owner: Any, names: Any) -> None:
    for name in names:
        setattr(owner, name, Sink())


class _WandbConfig(dict[str, Any]):
    """Scripts read their hyperparameters back from `wandb.config`."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, content: Any = None, allow_val_change: Any = None) -> None:  # type: ignore[override]
        super().update(content if isinstance(content, Mapping) else getattr(content, "__dict__", {}))

    def as_dict(self) -> dict[str, Any]:
        return dict(self)


def _start_wandb_run(*_: Any, config: Any = None, **__: Any) -> Sink:
    """W&B's own disabled mode would do, but it starts a thread, and the process could then not be forked."""
    run: Any = Sink()
    run.config, run.step, run.resumed = _WandbConfig(), 0, False
    run.config.update(config)
    when_imported("wandb", functools.partial(_make_current, run=run))
    return run


def _make_current(wandb: Any, run: Any) -> None:
    wandb.run, wandb.config = run, run.config


def _join_wandb_run(logger: Any, arguments: dict[str, Any]) -> None:
    """Modules rely on their WandbLogger to have started the run that `wandb.run` names."""
    logger.experiment = getattr(sys.modules.get("wandb"), "run", None) or _start_wandb_run(**arguments)


def _mute_mlflow(mlflow: Any) -> None:
    for owner in (mlflow, mlflow.MlflowClient):
        _drop(owner, [name for name in dir(owner) if name.startswith(_MLFLOW_WRITES) and name not in _MLFLOW_KEPT])
    _drop(mlflow, ["active_run", "last_active_run", "get_artifact_uri"])


def _mute_reporters(trainer: Any) -> None:
    """Those that `report_to` names, whichever service each is for."""
    trainer.get_reporting_integration_callbacks = lambda *_, **__: []


def _mute_clearml(clearml: Any) -> None:
    task: Any = Sink()
    task.connect = task.connect_configuration = lambda content, *_, **__: content
    clearml.Task.init = clearml.Task.current_task = staticmethod(lambda *_, **__: task)
    _drop(clearml.Logger, ["current_logger"])
