"""`optimize` and `Meter`, for a plain PyTorch loop."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.errors import ConfigError, did_you_mean
from trainperf.measure.batches import count_samples
from trainperf.measure.memory import MB, device_peak, host_bytes
from trainperf.records import metrics
from trainperf.records.applied import Ledger
from trainperf.settings import DEFAULTS, Settings
from trainperf.techniques.compile import records_graphs

Model = TypeVar("Model", bound=torch.nn.Module)
Batch = TypeVar("Batch")
_FOR_PLAIN_LOOPS = ("channels_last", "checkpointing", "compile", "fused_optimizer")


def optimize(
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    blocks: Sequence[str] | None = None,
    **settings: Any,
) -> Model:
    """Apply `channels_last`, `checkpointing`, `compile` and `fused_optimizer` in place, for a plain PyTorch loop.

    A setting that has no effect on this model raises a warning that says why.
    """
    for key in settings:
        if key not in _FOR_PLAIN_LOOPS:
            advice = " Use trainperf.Trainer for it." if key in DEFAULTS else did_you_mean(key, _FOR_PLAIN_LOOPS)
            raise ConfigError(f"optimize takes {', '.join(_FOR_PLAIN_LOOPS)}, and not {key}.{advice}")
    # Nothing here is ever taken back, so a default value must not switch off what the user has set up.
    chosen = Settings(**Settings(**settings).changed())
    if chosen.fused_optimizer and optimizer is None:
        raise ConfigError("fused_optimizer needs the optimizer: optimize(model, optimizer, fused_optimizer=True).")
    if chosen.checkpointing == "auto":
        raise ConfigError("checkpointing=auto replays a step, which needs a Trainer. Use ops, selective or full here.")
    device = next(model.parameters(), torch.empty(0)).device
    run = Run(Adapter(device), Ledger(chosen, announce=warnings.warn), blocks=blocks)
    run.prepare_model(model)
    run.prepare_optimizer(*([optimizer] if optimizer else []))
    if records_graphs(chosen.compile, device):
        warnings.warn(
            f"compile={chosen.compile} replays CUDA graphs, which overwrite gradients at each forward pass. "
            "If your loop accumulates gradients, use compile=default.",
            stacklevel=2,
        )
    for key, reason in run.ledger.no_effect.items():
        warnings.warn(f"{key} has no effect: {reason}.", stacklevel=2)
    return model


class Meter:
    """Times a loop over `watch(loader)`, one batch to a step, for this process.

    The first `warmup` steps, and any that compiles, are reported apart. Time between two loops, such as
    validation, is left out. `count` gives a batch's samples where they cannot be told from the loader or its shape.
    """

    def __init__(self, warmup: int = 3, count: Callable[[Any], int] | None = None) -> None:
        self._run, self._count = Run(Adapter(torch.device("cpu")), Ledger(Settings())), count
        self._run.monitor.train_start()
        self._run.monitor.warmup_steps = warmup

    def watch(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        run = self._run
        if torch.cuda.is_initialized():
            run.monitor.clock.device = torch.device("cuda", torch.cuda.current_device())
        run.monitor.clock.resume()
        for index, batch in enumerate(loader):
            run.batch_start(batch, index, self._count(batch) if self._count else count_samples(batch, loader, index))
            yield batch  # a step that `break` leaves is not counted: nothing says when, or whether, it ended
            run.batch_end()

    @property
    def metrics(self) -> dict[str, float]:
        """The figures so far, under the usual names. Those of the steady state appear once there is one."""
        figures, clock = self._run.monitor.running_metrics(), self._run.monitor.clock
        figures |= {metrics.WARMUP_S: clock.warmup.seconds, metrics.HOST_MB: host_bytes() / MB}
        if clock.device.type == "cuda":
            figures[metrics.PEAK_MB] = device_peak(clock.device) / MB
        return figures

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.4g}" for name, value in self.metrics.items())
