"""Step replay: run one batch from the current state, see what comes of it, and put everything back."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainperf._utils import pauses, torch_internals
from trainperf._utils.patch import override
from trainperf._utils.replay_state import ReplaySnapshot
from trainperf._utils.rng import preserve_rng
from trainperf._utils.snapshot import OptimizerSnapshot
from trainperf._utils.step import Step, copy_batch, loss_of
from trainperf.measure.flops import synchronize
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.measure.sketch import Sketches, sketch
from trainperf.measure.trace import StepTrace

if TYPE_CHECKING:
    from trainperf.core.run import Run

_SPARSE_ROWS = 4093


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
    copy_on_write: bool = False,
    loss_scale: float = 1,
) -> StepResult:
    """Run `step.function` on a copy of the batch. With several ranks, all must call this together.

    Even if the step raises, the model, its gradients, the optimizers and the random generators are restored, and
    so are callbacks, schedulers and the globals that the model's code names. Nothing is logged, printed or appended
    to a file.

    Args:
        backward: Compute the gradients. Without `update` there are none for sharded weights, and the
            optimizers are held back from a step that calls them itself.
        update: Run the optimizers too, and then a second step in which the peak memory is measured. It costs a copy
            of the weights and the optimizers' state on the host.
        accumulate: The times that the batch is run before the optimizers are.
        autocast: False runs the step in the weights' own precision.
        within: A context around the forward and backward passes, such as `DisableRandomness()`.
        frozen_weights: Also restore frozen parameters, which a step may change as it does an averaged teacher's.
        copy_on_write: Restore every weight, and copy none that the step leaves alone. It slows each operator, and
            leaves `changes` empty.
        loss_scale: As a GradScaler's, for the backward pass. Not with `update`.
    """
    result, model = StepResult(), run.model
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    is_sharded = any(map(torch_internals.is_sharded, model.parameters()))

    def copies() -> list[Any]:
        return [run.prepare_batch(copy_batch(batch)) for _ in range(accumulate)]

    bare = bare_step(run, step, autocast)
    with contextlib.ExitStack() as undo:
        before = undo.enter_context(restoring(run, result.logged, update, frozen_weights, copy_on_write))
        passes = _BackwardPasses(weights if backward and not is_sharded else {}, loss_scale, result, undo)
        if run.adapter.manual_optimization and not update:
            undo.enter_context(run.adapter.hold_optimizers(passes.manual_backward, passes.collect))
            undo.callback(override(torch.Tensor, "backward", lambda *args, **kw: passes.manual_backward(*args, **kw)))
        if not update:
            _restore_optimizers_that_step(undo, passes.collect if run.adapter.manual_optimization else None)

        batches = copies()
        with _timed(result, run.device), before.watching(), within or contextlib.nullcontext():
            result.output = _accumulate(run, bare, batches) if update else run.step(bare, batches[0])
            loss = loss_of(result.output)
            if not update and not run.adapter.manual_optimization and loss is not None:
                passes.backward(loss, keep=bool(run.step_wrappers))  # a wrapper may have run passes of its own
        if loss is not None and result.loss is None:
            result.loss = loss.item()
        result.changes = {} if copy_on_write else before.changes()
        passes.weights = weights
        passes.collect(None)
        if update:
            with _timed(result, run.device):
                _update(run, bare, copies, loss)
            result.peak_bytes = _peak_bytes(run, bare, copies)
    return result


def bare_step(run: Run, step: Step, autocast: bool = True) -> Step:
    """Through the run's step wrappers, but not through DDP or the framework's hooks."""

    def forward(samples: Any) -> Any:
        with run.autocast() if autocast else contextlib.nullcontext():
            return step.function(samples)

    return Step(step.stage, step.function, forward, step.loader_index, run.model.zero_grad, no_sync=step.no_sync)


@contextlib.contextmanager
def restoring(
    run: Run, logged: dict[str, dict[str, Any]], optimizers: bool, frozen_weights: bool, copy_on_write: bool = False
) -> Iterator[ReplaySnapshot]:
    """Whatever steps change within this is put back. They must run within the snapshot's `watching`."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(preserve_rng(run.device))
        undo.enter_context(_gradients_set_aside(run))
        undo.enter_context(run.adapter.capture_logs(logged))
        undo.enter_context(run.adapter.mute_loggers())
        others = [*run.adapter.stateful_objects(), run.optimizers]
        before = ReplaySnapshot(run.model, others, frozen_weights=frozen_weights, copy_on_write=copy_on_write)
        undo.callback(before.restore)
        if optimizers:
            undo.callback(OptimizerSnapshot(run.optimizers).restore)
        yield before


def train_on(run: Run, step: Step, copies: Callable[[], list[Any]], batches: list[Any]) -> torch.Tensor | None:
    """One optimizer step on `batches`. `copies` gives the same again. Returns the last loss."""
    loss = loss_of(_accumulate(run, step, batches))
    _update(run, step, copies, loss)
    return loss


@dataclass
class _BackwardPasses:
    """Computes gradients without the hooks that `Tensor.backward` would run: DDP's, or an optimizer's."""

    weights: dict[str, torch.nn.Parameter]
    scale: float
    result: StepResult
    undo: contextlib.ExitStack
    first_node: int = field(default_factory=torch_internals.nodes_made)

    def manual_backward(
        self, loss: torch.Tensor, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, **_: Any
    ) -> None:
        """With the arguments of `Tensor.backward`."""
        self.backward(loss if gradient is None else (loss * gradient).sum(), True, retain_graph or create_graph)

    def backward(self, loss: torch.Tensor, keep: bool = True, retain_graph: bool = False) -> None:
        """Unless `keep` asks for `.grad`, each gradient is sketched and freed as it arrives."""
        self.result.loss = (self.result.loss or 0) + loss.item()
        weights = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        if not loss.requires_grad or not self.weights:
            return
        nodes = _nodes(loss)
        # The real step will need what a hook or an earlier batch has added to the graph.
        retain_graph |= any(torch_internals.is_older(node, self.first_node) for node in nodes)
        is_reentrant = any("Checkpoint" in node.name() for node in nodes)  # it allows only `torch.autograd.backward`
        leaves = dict.fromkeys(weights.values())
        for node in nodes if keep or is_reentrant else ():  # a step may read an input's gradient, as an attack does
            if (leaf := getattr(node, "variable", None)) is not None and leaf not in leaves and leaf.requires_grad:
                leaves[leaf] = None
                self.undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None if leaf.grad is None else leaf.grad.clone()
        if is_reentrant:
            if not any(torch_internals.hook_tables_of(weight)[1] for weight in weights.values()):
                scale = 1 if keep else self.scale  # earlier passes may have left gradients
                torch.autograd.backward(loss * scale, retain_graph=retain_graph)
                for weight in weights.values():
                    weight.grad = None if weight.grad is None else weight.grad.div_(scale)
            return
        with contextlib.ExitStack() as hooks:
            for name, weight in () if keep else weights.items():
                hooks.enter_context(weight.register_hook(functools.partial(self._sketch, name)))
            options: Any = {"retain_graph": retain_graph, "allow_unused": True}
            gradients = list(torch.autograd.grad(loss * self.scale, list(leaves), **options)) if leaves else []
        for leaf in reversed(leaves) if keep else ():
            if (gradient := gradients.pop()) is not None:  # so that there is never a second copy of them all
                leaf.grad = gradient / self.scale if leaf.grad is None else leaf.grad + gradient / self.scale

    def collect(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Record `.grad` of the weights that the optimizer would now update, or at the end of all that are left."""
        if optimizer is None and self.result.gradients:
            return
        groups = optimizer.param_groups if optimizer else [{"params": self.weights.values()}]
        wanted = {weight for group in groups for weight in group["params"]}
        for name, weight in self.weights.items():
            if weight.grad is not None and weight in wanted:
                self.result.gradients[name] = sketch_gradient(torch_internals.local(weight.grad))

    def _sketch(self, name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        with torch_internals.without_dispatch_modes():
            self.result.gradients[name] = sketch_gradient(gradient) / float(self.scale)
            return gradient.new_zeros(()).expand_as(gradient) if gradient.layout == torch.strided else None


def sketch_gradient(gradient: torch.Tensor) -> Any:
    gradient = gradient.detach().resolve_conj()
    if not gradient.is_sparse or len(gradient) <= _SPARSE_ROWS:
        return sketch(gradient)
    # Dense, it would be as large as the whole table. Rows are added up with signs instead, which preserves distances.
    rows, values = (gradient := gradient.coalesce()).indices()[0], gradient.values()
    signs = (1 - 2 * (rows // _SPARSE_ROWS % 2)).view(-1, *[1] * (values.dim() - 1))
    return sketch(values.new_zeros(_SPARSE_ROWS, *values.shape[1:]).index_add_(0, rows % _SPARSE_ROWS, values * signs))


def _nodes(loss: torch.Tensor) -> set[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (source for source, _ in node.next_functions)
    return seen


def _restore_optimizers_that_step(undo: contextlib.ExitStack, on_step: Callable[[Any], None] | None) -> None:
    """A step may have an optimizer that the framework does not know, or reach one through a wrapper such as SAM."""
    stepped = set()

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with torch_internals.without_dispatch_modes():
            if on_step:
                on_step(optimizer)
            if optimizer not in stepped:
                stepped.add(optimizer)
                undo.callback(OptimizerSnapshot([optimizer]).restore)

    undo.enter_context(register_optimizer_step_pre_hook(before_step))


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
        train_on(run, step, copies, batches)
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
