"""What `prepare_dataloader` needs to know about the ranks, the device and the training loop."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainperf._utils.world import World
from trainperf.errors import Unsupported
from trainperf.settings import Settings

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class LoaderContext:
    """The defaults describe a plain loop in one CPU process."""

    device: torch.device = CPU
    world: World = World()  # noqa: RUF009  # it is frozen
    local_ranks: int = 1  # the processes on this machine
    # The batch size per rank that the script would choose on its own ranks, given the one that it chose here.
    original_batch_size: Callable[[int], int] = lambda size: size
    accumulation: int = 1  # the batches in one optimizer step, as the script chose
    adds_distributed_sampler: bool = False  # whether the framework gives the script's own ranks a DistributedSampler
    has_transfer_hooks: bool = False  # whether the script's code sees each batch before it moves to the device
    epoch: Callable[[], int] = lambda: 0  # the current epoch

    def global_batch_size(self, settings: Settings, loader_batch_size: int | None) -> int | None:
        """The samples in one batch on all ranks together, under the settings."""
        if not settings.batch_size:
            return loader_batch_size and self.original_batch_size(loader_batch_size) * self.world.script_ranks
        if settings.batch_size % self.accumulation:
            raise Unsupported(
                f"batch_size={settings.batch_size} does not split over the project's own "
                f"accumulate_grad_batches={self.accumulation}. Try a multiple of it."
            )
        return settings.batch_size // self.accumulation
