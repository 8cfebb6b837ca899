"""Where trainperf reaches into Lightning's loops. Everything here is put back when a run ends."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from trainperf.techniques.channels_last import channels_last_batch
from trainperf.techniques.undo import override
from trainperf.trainer.checkpoints import is_sharded_checkpoint, load_checkpoint
from trainperf.trainer.monitor import Monitor
from trainperf.trainer.weighting import Window, denominator


def wrap(undo: ExitStack, target: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorate a function to take the place of a method. It gets the method as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        undo.callback(override(target, name, functools.partial(wrapper, getattr(target, name))))

    return install


def time_steps(undo: ExitStack, trainer: Trainer, monitor: Monitor) -> None:
    loop = trainer.fit_loop.epoch_loop

    @wrap(undo, loop, "on_run_start")
    def start_epoch(original: Any, fetcher: Any) -> None:
        monitor.clock.resume()  # restarting the loader is part of training
        original(fetcher)

    @wrap(undo, loop, "on_advance_end")
    def end_batch(original: Any, fetcher: Any) -> None:
        monitor.batch_finished()
        original(fetcher)

    @wrap(undo, loop.val_loop, "run")
    def validate(original: Any) -> Any:
        results = original()
        monitor.clock.resume()
        return results


def hold_schedulers_on_skipped_steps(undo: ExitStack, trainer: Trainer) -> None:
    @wrap(undo, trainer.fit_loop.epoch_loop, "update_lr_schedulers")
    def update(original: Any, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not getattr(trainer.precision_plugin, "skipped_last", False):
            original(interval, update_plateau_schedulers)


def keep_random_state_at_start(undo: ExitStack, trainer: Trainer) -> None:
    """Lightning seeds again when it joins the ranks, which would shuffle the data unlike one device does."""

    @wrap(undo, trainer.strategy, "setup_environment")
    def join(original: Any) -> None:
        with isolate_rng(include_cuda=False):
            original()


def convert_inputs(undo: ExitStack, trainer: Trainer) -> None:
    @wrap(undo, trainer.strategy, "batch_to_device")
    def move(original: Any, *args: Any, **kwargs: Any) -> Any:
        return channels_last_batch(original(*args, **kwargs))


def weight_losses(undo: ExitStack, trainer: Trainer, monitor: Monitor) -> None:
    strategy = trainer.strategy
    window = Window(trainer.accumulate_grad_batches, trainer.world_size, strategy.root_device)
    scales: list[Any] = []

    @wrap(undo, strategy, "training_step")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if torch.is_tensor(loss):
            # Lightning's learning-rate finder runs without the callbacks, and so without the count.
            samples = monitor.batch_samples if monitor in trainer.callbacks else 1  # type: ignore[attr-defined]
            scales[:] = [window.scale(denominator(loss, samples), samples > 0, monitor.loaders.ranks)]
        elif not trainer.fit_loop._should_accumulate():
            window.close(trainer.lightning_module.parameters())
        return output

    @wrap(undo, strategy, "backward")
    def backward(original: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(loss * scales[0], *args, **kwargs)
        if not trainer.fit_loop._should_accumulate():
            window.close(trainer.lightning_module.parameters())
        return result


def read_sharded_checkpoints(undo: ExitStack, trainer: Trainer) -> None:
    @wrap(undo, trainer.strategy, "load_checkpoint")
    def load(original: Any, path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return load_checkpoint(path, weights_only) if is_sharded_checkpoint(path) else original(path, weights_only)
