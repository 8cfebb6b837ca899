"""A lightning.Trainer that is attached from the start."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from trainperf._utils import torch_internals
from trainperf.errors import ConfigError
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attach import attach
from trainperf.integrations.lightning.attachment import Attachment
from trainperf.settings import Settings

# For each setting, the arguments of Lightning's that decide the same thing, with their defaults.
_CONFLICTING_ARGUMENTS: dict[str, dict[str, Any]] = {
    "precision": {"precision": None},
    "batch_size": {"accumulate_grad_batches": 1},
    "micro_batch_size": {"accumulate_grad_batches": 1},
    "cudnn_benchmark": {"benchmark": None, "deterministic": False},
    "accelerator": {"accelerator": "auto"},
    "devices": {"devices": "auto"},
    "num_nodes": {"num_nodes": 1},
    "strategy": {"strategy": "auto"},
    "tensor_parallel": {"strategy": "auto"},
}


class Trainer(lightning.Trainer):
    """Takes Lightning's own arguments too, with Lightning's meaning, and modules of either import.

    Args:
        settings: Settings, or the path of a settings file. The default changes nothing.
        blocks: Class names or paths (`layers.*`) of the modules to checkpoint and shard. Default: the repeated ones.
        memory_budget: A limit on `memory/peak_mb`, such as "16GB". `micro_batch_size="auto"` keeps within it.
        sharded_checkpoints: Save folders to which each rank writes its own shards, in place of single files.
    """

    trainperf: Attachment
    callbacks: list[lightning.Callback]

    def __init__(
        self,
        settings: Mapping[str, Any] | str | os.PathLike[str] | Settings | None = None,
        *,
        blocks: list[str] | None = None,
        memory_budget: str | int | None = None,
        sharded_checkpoints: bool = False,
        **arguments: Any,
    ) -> None:
        self.settings = Settings.of(settings)
        _check_conflicts(self.settings, arguments)
        self._options = {"blocks": blocks, "memory_budget": memory_budget, "sharded_checkpoints": sharded_checkpoints}
        self._arguments = {key: copy.copy(value) if type(value) is list else value for key, value in arguments.items()}
        if "pytorch_lightning" in _packages_in(arguments):
            self.__class__ = _for_pytorch_lightning(type(self))  # type: ignore[arg-type]
        arguments.update(_on_own_devices(self.settings, arguments))
        super().__init__(**arguments)  # LightningCLI reads this line to learn the arguments
        attach(self, self.settings, **self._options)  # type: ignore[arg-type]
        if self.settings.changed().keys() & {"devices", "num_nodes", "tensor_parallel"}:
            # The ranks come from the settings alone, so they split the one batch.
            self.trainperf.own_placement = dataclasses.replace(self.trainperf.own_placement, devices=1, num_nodes=1)
        self._as_made = vars(self) | {"callbacks": list(self.callbacks)}

    @property
    def metrics(self) -> dict[str, float]:
        """Speed, memory and loss scaling in the latest fit, under the usual names."""
        return self.trainperf.metrics

    @property
    def applied(self) -> dict[str, Any]:
        """The value that each setting really had."""
        return self.trainperf.applied

    @property
    def no_effect(self) -> dict[str, str]:
        """The settings that changed nothing here, each with the reason."""
        return self.trainperf.no_effect

    @property
    def notes(self) -> list[str]:
        """Where the settings changed the maths, or are likely to disappoint."""
        return self.trainperf.notes

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self._match_import_of(model)
        super().fit(model, *args, **kwargs)

    def validate(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._match_import_of(model)
        return super().validate(model, *args, **kwargs)

    def test(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._match_import_of(model)
        return super().test(model, *args, **kwargs)

    def predict(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._match_import_of(model)
        return super().predict(model, *args, **kwargs)

    def _match_import_of(self, model: Any) -> None:
        """Each copy of Lightning refuses the other's modules, so this is rebuilt from the one that `model` uses."""
        wanted = internals.package_name(torch_internals.uncompiled(model))
        if wanted in (None, internals.package_name(self)):
            return
        if _packages_in(self._arguments) or self.lightning_module is not None:
            raise ConfigError(
                f"The module comes from {wanted}, and the Trainer's callbacks, logger, plugins or earlier module from "
                f"{internals.package_name(self)}. Import them all from one."
            )
        made, options, arguments = vars(self).pop("_as_made"), self._options, self._arguments
        added = [callback for callback in self.callbacks if callback not in made["callbacks"]]
        changed = {key: value for key, value in vars(self).items() if key not in made or made[key] is not value}
        limits = {name: getattr(self.fit_loop, name) for name in ("min_epochs", "max_epochs")}
        settings, max_steps = self.trainperf.settings, self.max_steps
        vars(self).clear()
        self.__class__ = _for_pytorch_lightning(type(self))
        Trainer.__init__(self, settings, **options, **arguments | limits | {"max_steps": max_steps})
        vars(self).update(changed | {"callbacks": self.callbacks + added})


@functools.cache
def _for_pytorch_lightning(cls: type) -> Any:
    """`cls`, with the methods of `pytorch_lightning`'s Trainer ahead of `lightning`'s."""
    import pytorch_lightning

    if issubclass(cls, pytorch_lightning.Trainer):
        return cls

    class Uninitialised(lightning.Trainer):
        def __init__(self) -> None:
            """`pytorch_lightning`'s constructor calls this, and does all the work itself."""

    return type(cls.__name__, (cls, type("Older", (pytorch_lightning.Trainer, Uninitialised), {})), {})


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _packages_in(arguments: dict[str, Any]) -> set[str]:
    names = (internals.package_name(item) for value in arguments.values() for item in _listed(value))
    return {name for name in names if name}


def _on_own_devices(settings: Settings, arguments: dict[str, Any]) -> dict[str, Any]:
    """Lightning's arguments, such that it can be constructed under torchrun and under the settings' accelerator."""
    if settings.accelerator == "cpu":
        arguments = arguments | {"accelerator": "cpu"}
    if arguments.get("devices", "auto") != "auto":
        return arguments
    if TorchElasticEnvironment.detect():
        on_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return {"num_nodes": int(os.environ["WORLD_SIZE"]) // on_node} | arguments | {"devices": on_node}
    return arguments | {"devices": 1} if settings.devices else arguments


def _check_conflicts(settings: Settings, arguments: dict[str, Any]) -> None:
    for key, value in settings.changed().items():
        for name, default in _CONFLICTING_ARGUMENTS.get(key, {}).items():
            if arguments.get(name) not in (None, default):
                raise ConfigError(
                    f"Settings({key}={value!r}) and Trainer({name}={arguments[name]!r}) decide the same thing. "
                    "Keep one."
                )
    for plugin in _listed(arguments.get("plugins")):
        if "precision" in settings.changed() and isinstance(plugin, internals.precision_plugin_class(plugin)):
            raise ConfigError(
                f"Settings(precision={settings.precision!r}) and Trainer(plugins={type(plugin).__name__}) "
                "decide the same thing. Keep one."
            )
