"""Turn Settings into arguments for Lightning's Trainer."""

import os
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from trainperf.errors import ConfigError, Unsupported
from trainperf.rules import is_sharded
from trainperf.settings import Settings
from trainperf.techniques.precision import best_precision
from trainperf.trainer.amp import Mixed
from trainperf.trainer.sharding import ShardedStrategy

# For each setting, the arguments of Lightning's that decide the same thing, with their defaults.
_SAME_THING: dict[str, dict[str, Any]] = {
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


def device_type(accelerator: str | Accelerator) -> str:
    if not isinstance(accelerator, str):
        return {CUDAAccelerator: "cuda", MPSAccelerator: "mps"}.get(type(accelerator), "cpu")
    available = [name for name, kind in (("cuda", CUDAAccelerator), ("mps", MPSAccelerator)) if kind.is_available()]
    if accelerator in ("gpu", "cuda", "mps"):
        if not available or accelerator not in ("gpu", *available):
            raise Unsupported(f"accelerator={accelerator}: this machine has no such device. Try accelerator=cpu.")
        return available[0] if accelerator == "gpu" else accelerator
    return next(iter(available), "cpu") if accelerator == "auto" else accelerator


def device_count(devices: Any, kind: str) -> int:
    """The devices on this node that Lightning would take."""
    if kind != "cuda":
        count = int(devices) if str(devices).isdigit() else 1
        if kind == "mps" and count > 1:
            raise Unsupported(f"devices={count}: Apple's GPU is one device. Try accelerator=cpu.")
        return count
    present = torch.cuda.device_count()
    if isinstance(devices, str):
        devices = [int(i) for i in devices.split(",") if i.strip()] if "," in devices else devices
    if isinstance(devices, list | tuple):
        count, needed = len(devices), max(devices) + 1
    else:
        count = needed = int(devices) if str(devices).isdigit() else present
    if needed > present:
        raise Unsupported(f"devices={devices} needs {needed} GPUs, and this machine has {present}.")
    return count


def lightning_arguments(settings: Settings, given: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """`given` with what the settings decide, and the precision that `auto` came to."""
    plugins = given.get("plugins") or []
    plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
    changed = settings.changed()
    _check_conflicts(changed, given, plugins)
    arguments = given | {key: changed[key] for key in ("accelerator", "devices", "num_nodes") if key in changed}
    if isinstance(settings.devices, tuple):
        arguments["devices"] = list(settings.devices)
    if TorchElasticEnvironment.detect() and arguments.get("devices", "auto") == "auto":
        on_node = int(os.environ["LOCAL_WORLD_SIZE"])
        arguments = {"num_nodes": int(os.environ["WORLD_SIZE"]) // on_node} | arguments | {"devices": on_node}

    kind = device_type(arguments.get("accelerator", "auto"))
    ranks = device_count(arguments.get("devices", "auto"), kind) * arguments.get("num_nodes", 1)
    if is_sharded(settings) and ranks > 1:
        arguments["strategy"] = ShardedStrategy(settings.tensor_parallel)
    precision = best_precision(torch.device(kind)) if settings.precision == "auto" else settings.precision
    if precision in ("bf16", "fp16"):
        arguments["plugins"] = [*plugins, Mixed(precision, kind)]
    return arguments, precision


def _check_conflicts(changed: dict[str, Any], given: dict[str, Any], plugins: list[Any]) -> None:
    for key, value in changed.items():
        for name, default in _SAME_THING.get(key, {}).items():
            if given.get(name) not in (None, default):
                raise ConfigError(
                    f"Settings({key}={value!r}) and Trainer({name}={given[name]!r}) decide the same thing. Keep one."
                )
    for plugin in plugins:
        if isinstance(plugin, Precision) and "precision" in changed:
            raise ConfigError(
                f"Settings(precision={changed['precision']!r}) and Trainer(plugins={type(plugin).__name__}) "
                "decide the same thing. Keep one."
            )
