"""What differs under Hugging Face's Trainer and its subclasses: `compute_loss` is a step, and the length is known."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from trainperf._utils.patch import override, wrap

if TYPE_CHECKING:
    from trainperf.integrations.torch.watcher import Watcher


def patch(watcher: Watcher, module: Any) -> None:
    """`module` is `transformers.trainer`."""

    @watcher.wrap(module.Trainer, "train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if watcher.trainer is not None or watcher.in_call or not watcher.is_listening:
            with watcher.paused():  # a probe that a callback trains is not what the settings were tuned for
                return original(trainer, *args, **kwargs)
        if watcher.loop and watcher.loop.is_prepared:
            watcher.loop.finish()
        with contextlib.ExitStack() as undo:
            undo.callback(override(watcher, "trainer", trainer))
            _hook(watcher, trainer, undo)
            try:
                output = original(trainer, *args, **kwargs)
            except Exception:
                if watcher.loop:  # the script may try again, with a smaller batch
                    watcher.loop.abandon()
                raise
            if watcher.loop:
                watcher.loop.finish()
            return output


def _hook(watcher: Watcher, trainer: Any, undo: contextlib.ExitStack) -> None:
    @wrap(undo, trainer, "compute_loss")
    def compute_loss(original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # `num_items_in_batch` is among the other arguments, and stays as it is whatever becomes of the inputs.
        def step(inputs: Any) -> Any:
            return original(model, inputs, *args, **kwargs)

        return watcher.call(model, "compute_loss", step, (inputs,), {})

    def end_batch(original: Any, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        if watcher.training and watcher.is_listening:
            watcher.training.end_batch()
        return control

    for event in ("on_substep_end", "on_step_end"):
        wrap(undo, trainer.callback_handler, event)(end_batch)


def steps_left(trainer: Any) -> int:
    """0 before the Trainer has counted them."""
    return trainer.state.max_steps - trainer.state.global_step


def stateful_objects(trainer: Any) -> list[Any]:
    """A subclass's `compute_loss` may collect figures in the Trainer, as TRL's do."""
    is_own = not type(trainer).compute_loss.__module__.startswith("transformers.")
    return [trainer] if is_own else []


def mute(trainer: Any) -> contextlib.ExitStack:
    undo = contextlib.ExitStack()
    undo.callback(override(trainer, "log", lambda *args, **kwargs: None))
    return undo
