"""What a `Run` asks of the framework that drives it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainperf._utils.world import World
from trainperf.data.loader.context import LoaderContext
from trainperf.errors import Unsupported
from trainperf.settings import Settings


class Adapter:
    """These answers describe a plain loop in one process. A framework's adapter overrides those that differ."""

    def __init__(self, device: torch.device, world: World | None = None) -> None:
        self.device, self.world = device, world or World()
        self.is_training = True  # False in a run that only validates, tests or predicts
        self.is_sharded = False  # whether the settings shard the weights
        self.is_sharded_by_script = False
        self.step_methods: dict[str, str] = {}  # for each stage, the model's method that runs a step

    def left_out(self, settings: Settings) -> dict[str, str]:
        """The given keys that cannot apply to this loop, each with the reason."""
        return {}

    # The loop

    @property
    def epoch(self) -> int:
        return 0

    @property
    def global_step(self) -> int:
        return 0

    @property
    def is_last_batch(self) -> bool:
        """Of its epoch."""
        return False

    @property
    def may_accumulate(self) -> bool:
        """Whether the script accumulates gradients now, or will later."""
        return False

    @property
    def is_accumulating(self) -> bool:
        """Whether another batch follows the current one before the optimizer steps."""
        return False

    @property
    def skipped_step(self) -> bool:
        """Whether loss scaling skipped the latest optimizer step."""
        return False

    def loader_context(self) -> LoaderContext:
        return LoaderContext(device=self.device, world=self.world)

    # The step

    @property
    def manual_optimization(self) -> bool:
        """Whether the step function itself calls `backward` and the optimizer."""
        return False

    @property
    def has_several_loaders(self) -> bool:
        """Whether a training batch is a collection of batches, one from each loader."""
        return False

    def why_no_replay(self, stage: str) -> str | None:
        """Why this stage's step cannot be run on a batch of our choice, if it cannot."""
        return None

    def check_splitting(self, uses_micro_batches: bool) -> None:
        """Raise Unsupported unless the training step can be split into micro-batches, or over added ranks."""
        raise Unsupported("micro_batch_size and devices need a step function, which a plain loop does not have.")

    def uses_output(self, stage: str) -> bool:
        """Whether the user's code is given what the step returns."""
        return True

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the framework runs a forward pass."""
        return contextlib.nullcontext()

    @property
    def loss_scale(self) -> float:
        return 1

    def stateful_objects(self) -> list[Any]:
        """Beside the model and the optimizers, what a step may change: schedulers, callbacks and the like."""
        return []

    def hold_optimizers(
        self, backward: Callable[..., None], step: Callable[[torch.optim.Optimizer], None]
    ) -> contextlib.AbstractContextManager[Any]:
        """Under manual optimization: within this, the step's backward passes and updates call these instead."""
        return contextlib.nullcontext()

    def can_retry(self) -> bool:
        """Whether the batch that has just failed can be run again, even if only on this rank."""
        return self.world.size == 1

    def prepare_retry(self) -> None:
        """Called before it is."""

    def transfer(self, batch: Any) -> Any:
        """Turn a batch from the training loader into what the step is given."""
        return batch

    def capture_logs(self, logged: dict[str, dict[str, Any]]) -> contextlib.AbstractContextManager[Any]:
        """Within this, what the step logs goes into `logged` instead: for each name, the keyword arguments of `log`."""
        return contextlib.nullcontext()

    def mute_loggers(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, what the step sends straight to a logger, such as an image, is dropped."""
        return contextlib.nullcontext()

    def log(self, name: str, **arguments: Any) -> None:
        """Log as the step would. The arguments are `value`, and perhaps `reduce_fx`, `batch_size` and others."""

    # Ranks

    @property
    def wrapped_model(self) -> nn.Module | None:
        """The model inside DistributedDataParallel or the like, if it is."""
        return None

    def device_mesh(self) -> DeviceMesh | None:
        """The mesh to shard the model over, with dimensions "data" and "tensor". None if it needs no sharding."""
        return None

    def barrier(self) -> None:
        """Wait for all ranks."""

    def child_ranks(self) -> list[int]:
        """The ids of the other ranks' processes, if they are children of this one."""
        return []

    # Metrics

    @property
    def log_interval(self) -> int | None:
        """The steps between two calls of `log_metrics`. None for never."""
        return None

    def log_metrics(self, figures: dict[str, float]) -> None:
        """Send trainperf's own figures to the user's loggers."""

    def loss_scaling_metrics(self) -> dict[str, float]:
        return {}
