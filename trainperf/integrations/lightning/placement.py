"""Move a Trainer to the accelerator, devices and strategy that the settings give."""

from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils.torch_internals import SHARDS_ON_CPU
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.sharding import ShardedStrategy, sharded_strategy
from trainperf.records.rules import is_sharded
from trainperf.settings import Settings


@dataclass(frozen=True)
class Placement:
    """Where a training runs, in the words of the settings."""

    accelerator: str
    devices: int | tuple[int, ...]  # on each node; GPUs by index
    num_nodes: int
    strategy: str

    @classmethod
    def of(cls, trainer: Any) -> "Placement":
        # In a rank that the settings add, `root_device` would look past the end of the project's own devices.
        kind = (getattr(trainer.strategy, "parallel_devices", None) or [trainer.strategy.root_device])[0].type
        devices = tuple(trainer.device_ids) if kind == "cuda" else trainer.num_devices
        return cls(kind, devices, trainer.num_nodes, _strategy_name(trainer))

    @property
    def on_node(self) -> int:
        return len(self.devices) if isinstance(self.devices, tuple) else self.devices

    @property
    def ranks(self) -> int:
        return self.on_node * self.num_nodes

    def under(self, settings: Settings) -> "Placement":
        """With what the settings give in place of its own."""
        given = settings.given()
        kind = self.accelerator if settings.accelerator == "auto" else device_type(settings.accelerator)
        devices = given.get("devices", self.devices if kind == self.accelerator else self.on_node)
        count = device_count(devices, kind)
        if not isinstance(devices, tuple):
            devices = tuple(range(count)) if kind == "cuda" else count
        return Placement(kind, devices, given.get("num_nodes", self.num_nodes), given.get("strategy", self.strategy))


def _strategy_name(trainer: Any) -> str:
    """`ddp` for one device too, as in the settings."""
    strategies = internals.part_of(trainer, "strategies")
    if internals.shards_model(trainer):
        return "fsdp"
    return "deepspeed" if isinstance(trainer.strategy, strategies.DeepSpeedStrategy) else "ddp"


def device_type(accelerator: str) -> str:
    present = {"cuda": torch.cuda.device_count() > 0, "mps": torch.backends.mps.is_available()}
    available = [name for name in present if present[name]]
    if accelerator in ("gpu", "cuda", "mps"):
        if not available or accelerator not in ("gpu", *available):
            raise Unsupported(f"accelerator={accelerator}: this machine has no such device. Try accelerator=cpu.")
        return available[0] if accelerator == "gpu" else accelerator
    return next(iter(available), "cpu") if accelerator == "auto" else accelerator


def device_count(devices: int | str | tuple[int, ...], kind: str) -> int:
    """The devices on this node that a value of the `devices` setting stands for."""
    if kind != "cuda":
        if isinstance(devices, tuple):
            raise Unsupported(f"devices={list(devices)} names GPUs, and the accelerator is {kind}. Give a count.")
        count = devices if isinstance(devices, int) else 1
        if kind == "mps" and count > 1:
            raise Unsupported(f"devices={count}: Apple's GPU is one device. Try accelerator=cpu.")
        return count
    present = torch.cuda.device_count()
    if isinstance(devices, tuple):
        count, needed = len(devices), max(devices) + 1
    else:
        count = needed = devices if isinstance(devices, int) else present
    if needed > present:
        raise Unsupported(f"devices={devices} needs {needed} GPUs, and this machine has {present}.")
    return count


def place(trainer: Any, wanted: Placement, settings: Settings, environment: Any = None) -> None:
    """`environment` is a cluster environment for ranks that someone else has started."""
    present, strategies = Placement.of(trainer), internals.part_of(trainer, "strategies")
    project_shards = present.strategy == "fsdp" and settings.tensor_parallel == 1
    shards = is_sharded(settings) and wanted.ranks > 1 and not project_shards
    if wanted == present and not shards and environment is None:
        return
    strategy: Any = "auto"
    is_parallel = isinstance(trainer.strategy, strategies.ParallelStrategy) and not isinstance(
        trainer.strategy, ShardedStrategy
    )
    if shards and wanted.ranks > settings.tensor_parallel and wanted.accelerator == "cpu" and not SHARDS_ON_CPU:
        raise Unsupported("Sharding over CPU ranks needs torch 2.8 or later. Use strategy=ddp.")
    if shards:
        strategy = sharded_strategy(trainer, settings.tensor_parallel)
    elif is_parallel and wanted.strategy == present.strategy:
        strategy = internals.without_devices(trainer.strategy, ranks_exist=environment is not None)
    devices = list(wanted.devices) if isinstance(wanted.devices, tuple) else wanted.devices
    internals.reconnect(
        trainer,
        environment,
        accelerator=wanted.accelerator,
        devices=devices,
        num_nodes=wanted.num_nodes,
        strategy=strategy,
    )
