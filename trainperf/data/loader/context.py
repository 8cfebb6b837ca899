"""What `prepare_dataloader` needs to know about the ranks, the device and the training loop."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainperf.errors import Unsupported
from trainperf.settings import Settings

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class LoaderContext:
    """The defaults describe a plain loop in one CPU process."""

    device: torch.device = CPU
    # Data-parallel: the ranks of one tensor-parallel group see the same data, and count as one.
    rank: int = 0
    ranks: int = 1
    tensor_parallel: int = 1
    local_ranks: int = 1  # the processes on this machine
    # If the settings changed the ranks, the number that the script was written for. Its global batch is then kept,
    # and divided over the new ranks. None if the ranks are the script's own.
    original_ranks: int | None = None
    # The batch size per rank that the script would choose on `original_ranks`, given the one that it chose here.
    original_batch_size: Callable[[int], int] = lambda size: size
    accumulation: int = 1  # the batches in one optimizer step, as the script chose
    adds_distributed_sampler: bool = False  # whether the framework gives the script's own ranks a DistributedSampler
    has_transfer_hooks: bool = False  # whether the script's code sees each batch before it moves to the device
    epoch: Callable[[], int] = lambda: 0  # the current epoch

    @property
    def overrides_ranks(self) -> bool:
        return self.original_ranks is not None

    @property
    def script_ranks(self) -> int:
        """The ranks that each take one of the script's batches in a step, as the script was written."""
        return self.original_ranks or self.ranks

    def global_batch_size(self, settings: Settings, loader_batch_size: int | None) -> int | None:
        """The samples in one batch on all ranks together, under the settings."""
        if not settings.batch_size:
            return loader_batch_size and self.original_batch_size(loader_batch_size) * self.script_ranks
        if settings.batch_size % self.accumulation:
            raise Unsupported(
                f"batch_size={settings.batch_size} does not split over the project's own "
                f"accumulate_grad_batches={self.accumulation}. Try a multiple of it."
            )
        return settings.batch_size // self.accumulation
