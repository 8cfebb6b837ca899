"""Step replay: run one batch from the current state, see what comes of it, and put everything back."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils import pauses, torch_internals
from trainperf._utils.rng import preserve_rng
from trainperf._utils.snapshot import OptimizerSnapshot, Snapshot
from trainperf._utils.step import Step, copy_batch, loss_of
from trainperf.measure.flops import synchronize
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.measure.sketch import Sketches, sketches
from trainperf.measure.trace import StepTrace

if TYPE_CHECKING:
    from trainperf.core.run import Run


@dataclass
class StepResult:
    output: Any = None
    loss: float | None = None
    # By parameter name. They are computed without loss scaling.
    gradients: Sketches = field(default_factory=dict)
    logged: dict[str, dict[str, Any]] = field(default_factory=dict)  # as `Adapter.capture_logs` gives them
    changes: dict[str, Any] = field(default_factory=dict)  # to the model's state, as `Snapshot.changes` gives them
    seconds: float = 0.0
    peak_bytes: int | None = None


def replay_step(
    run: Run,
    step: Step,
    batch: Any,
    *,
    backward: bool = True,
    update: bool = False,
    accumulate: int = 1,
    autocast: bool = True,
    within: contextlib.AbstractContextManager[Any] | None = None,
    frozen_weights: bool = False,
) -> StepResult:
    """Run `step.function` on a copy of the batch. With several ranks, all must call this together.

    Even if the step raises, the model, its gradients, the optimizers and the random generators are restored, and
    nothing is logged. What the step does outside of those, such as writing a file, is not undone.

    Args:
        backward: Compute the gradients. Without `update` there are none for sharded weights, or under reentrant
            checkpointing, since both allow only `Tensor.backward`.
        update: Run the optimizers too, and then a second step in which the peak memory is measured. It costs a copy
            of the weights and the optimizers' state on the host.
        accumulate: The times that the batch is run before the optimizers are.
        autocast: False runs the step in the weights' own precision.
        within: A context around the forward and backward passes, such as `DisableRandomness()`.
        frozen_weights: Also restore frozen parameters, which a step may change as it does an averaged teacher's.
    """
    result, model = StepResult(), run.model
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    is_sharded = any(map(torch_internals.is_sharded, model.parameters()))

    def forward(samples: Any) -> Any:
        with run.autocast() if autocast else contextlib.nullcontext():
            return step.function(samples)

    def copies() -> list[Any]:
        return [run.prepare_batch(copy_batch(batch)) for _ in range(accumulate)]

    # Through the run's step wrappers, but not through DDP or the framework's hooks.
    bare = Step(step.stage, step.function, forward, step.loader_index, model.zero_grad, no_sync=step.no_sync)
    with contextlib.ExitStack() as undo:
        undo.enter_context(preserve_rng(run.device))
        undo.enter_context(_gradients_set_aside(run))
        undo.enter_context(run.adapter.capture_logs(result.logged))
        before = Snapshot(model, frozen_weights=frozen_weights)
        undo.callback(before.restore)
        if update:
            undo.callback(OptimizerSnapshot(run.optimizers).restore)

        batches = copies()
        with _timed(result, run.device), within or contextlib.nullcontext():
            result.output = _accumulate(run, bare, batches) if update else run.step(bare, batches[0])
            loss = loss_of(result.output)
            has_gradients = update or (backward and not is_sharded and _fill_gradients(loss, list(weights.values())))
        result.loss, result.changes = None if loss is None else loss.item(), before.changes()
        if has_gradients:
            gradients = ((name, weight.grad) for name, weight in weights.items() if weight.grad is not None)
            result.gradients = sketches((name, torch_internals.local(grad)) for name, grad in gradients)
        if update:
            with _timed(result, run.device):
                _update(run, bare, copies, loss)
            result.peak_bytes = _peak_bytes(run, bare, copies)
    return result


def _fill_gradients(loss: torch.Tensor | None, weights: list[torch.nn.Parameter]) -> bool:
    """Add to `.grad`, without the hooks that `backward` would run there: DDP's, or an optimizer's."""
    if loss is None or not loss.requires_grad or not weights:
        return False
    try:
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # as under reentrant checkpointing
        return False
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
    return True


def _accumulate(run: Run, step: Step, batches: list[Any]) -> Any:
    """The forward and backward passes of one optimizer step. Returns the last output."""
    for number, batch in enumerate(batches):
        with step.no_sync() if number < len(batches) - 1 else contextlib.nullcontext():
            output = run.step(step._replace(zero_grad=None) if number else step, batch)
            if run.adapter.manual_optimization:
                continue
            if not number and not run.calls_zero_grad:  # after the forward pass, which is when memory is highest
                run.model.zero_grad()
            if (loss := loss_of(output)) is not None and loss.requires_grad:
                loss.backward()
            for hook in run.after_backward:
                hook()
    return output


def _update(run: Run, step: Step, copies: Callable[[], list[Any]], loss: torch.Tensor | None) -> None:
    """The gradients are there already. Only a second call of the closure, as by LBFGS or SAM, computes new ones."""
    for optimizer in () if run.adapter.manual_optimization else run.optimizers:
        again = (loss_of(_accumulate(run, step, copies())) for _ in itertools.count())
        optimizer.step(closure=functools.partial(next, itertools.chain([loss], again)))


def _peak_bytes(run: Run, step: Step, copies: Callable[[], list[Any]]) -> int | None:
    if not StepTrace.available():
        return None
    batches = copies()
    probe = MemoryProbe(run.model, run.optimizers, batches[0], run.device, run.adapter.wrapped_model)
    try:
        _update(run, step, copies, loss_of(_accumulate(run, step, batches)))
    finally:
        probe.trace.stop()
    return probe.peak_bytes()


@contextlib.contextmanager
def _gradients_set_aside(run: Run) -> Iterator[None]:
    # The optimizers hold the shards of weights that FSDP has gathered for the moment.
    stepped = (weight for each in run.optimizers for group in each.param_groups for weight in group["params"])
    saved = {weight: weight.grad for weight in (*run.model.parameters(), *stepped)}
    for weight in saved:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in saved.items():
            weight.grad = gradient


@contextlib.contextmanager
def _timed(result: StepResult, device: torch.device) -> Iterator[None]:
    synchronize(device)
    start = pauses.clock()
    yield
    synchronize(device)
    result.seconds += pauses.clock() - start
