"""Switch an optimizer that already exists to or from its fused kernel, keeping its groups and schedulers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, undo_all
from trainperf._utils.snapshot_entries import has_plain_memory
from trainperf.errors import NoEffect

if TYPE_CHECKING:
    from trainperf.core.run import Run

Group = dict[str, Any]
_FLAGS = ("fused", "foreach")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")


def apply_fused_optimizer(run: Run, optimizers: list[Optimizer]) -> None:
    for optimizer in _innermost(optimizers) if run.changed_layout else ():
        match_layout(optimizer)
        if torch_internals.takes_hooks(optimizer):
            run.undo.callback(follow_layout(optimizer))

    def fuse() -> Undo:
        if any(getattr(module, "sparse", False) is True for module in run.model.modules()):
            raise NoEffect("fused kernels cannot take the model's sparse gradients")
        return fused_optimizer(optimizers)

    own = any(map(is_fused, optimizers))
    run.apply("fused_optimizer", fuse, own=own, switch_off=lambda: unfused_optimizer(optimizers))


def fused_optimizer(optimizers: list[Optimizer]) -> Undo:
    """GradScaler is not told, so it still unscales first and clipping and hooks see true gradients."""
    reasons = {optimizer: _why_not_fusable(optimizer) for optimizer in _innermost(optimizers)}
    if all(reasons.values()):
        raise NoEffect(next(iter(reasons.values()), "the module has no optimizer"))
    layers = _layers(optimizers)
    return undo_all(_switch(optimizer, True, layers) for optimizer, reason in reasons.items() if not reason)


def unfused_optimizer(optimizers: list[Optimizer]) -> Undo:
    def changes() -> Iterator[Undo]:
        for optimizer in filter(torch_internals.takes_hooks, filter(is_fused, _innermost(optimizers))):
            before = torch_internals.fuses_unscaling(optimizer, False)
            yield functools.partial(torch_internals.fuses_unscaling, optimizer, before)
            yield _switch(optimizer, False, _layers(optimizers))

    return undo_all(changes())


def is_fused(optimizer: Optimizer) -> bool:
    return any(group.get("fused") for inner in _innermost([optimizer]) for group in inner.param_groups)


def _wrapped_by(optimizer: Any) -> list[Optimizer]:
    """The optimizers that it hands its work to, as Lookahead, SAM, LARS and LightningOptimizer do."""
    values = getattr(optimizer, "__dict__", {}).values()
    members = (member for value in values for member in (value if type(value) in (list, tuple) else [value]))
    return [
        member
        for member in members
        if member is not optimizer
        and callable(getattr(type(member), "step", None))
        and isinstance(getattr(member, "param_groups", None), list)
    ]


def _layers(optimizers: list[Optimizer]) -> list[Optimizer]:
    """These optimizers and all that they wrap."""
    found = list(optimizers)
    for optimizer in found:
        found += [inner for inner in _wrapped_by(optimizer) if not any(inner is known for known in found)]
    return found


def _innermost(optimizers: list[Optimizer]) -> list[Optimizer]:
    """Those that update the weights. A wrapper may lack any part of an Optimizer, even if it inherits from one."""
    return [each for each in _layers(optimizers) if isinstance(each, Optimizer) and not _wrapped_by(each)]


def follow_layout(optimizer: Optimizer) -> Undo:
    """For weights whose layout we changed: keep the state in that layout, and save it in the usual one."""

    def before_update() -> None:
        for group in optimizer.param_groups:
            if group.get("fused"):
                _prepare(optimizer, group)

    def contiguous(_: Optimizer, saved: dict[str, Any]) -> None:
        # Loading keeps the saved strides, and a fused kernel would then pair the wrong elements without a word.
        saved["state"] = {
            index: {key: value.contiguous() if _is_image(value) else value for key, value in state.items()}
            if isinstance(state, dict)
            else state
            for index, state in saved["state"].items()
        }

    saving = optimizer.register_state_dict_post_hook(contiguous)
    return undo_all([saving.remove, _before_each_update(optimizer, before_update)])


def match_layout(optimizer: Optimizer) -> None:
    for inner in _innermost([optimizer]):
        for param, state in getattr(inner, "state", {}).items():
            if isinstance(param, torch.Tensor) and isinstance(state, dict):
                _match_strides(param, state)


def _why_not_fusable(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Adam | AdamW | SGD | Adagrad):
        return f"torch has no fused kernel for {name}"
    if not type(optimizer).step.__module__.startswith("torch.optim") or not torch_internals.takes_hooks(optimizer):
        return f"{name} has a step of its own"
    groups = optimizer.param_groups
    if all(group.get("fused") for group in groups):
        return f"{name} is fused already"
    return next(filter(None, (_why_not_fusable_group(optimizer, group) for group in groups)), None)


def _why_not_fusable_group(optimizer: Optimizer, group: Group) -> str | None:
    name, params = type(optimizer).__name__, group["params"]
    if not isinstance(optimizer, Adam | AdamW) and any(map(torch_internals.is_sharded, params)):
        return f"on sharded weights torch fuses Adam and AdamW, and not {name}"
    if isinstance(optimizer, Adagrad) and not all(param.is_cpu for param in params) and not _fuses_adagrad_on_cuda():
        return "this torch fuses Adagrad on a CPU only"
    if group.get("differentiable") or any(p.requires_grad and not p.is_floating_point() for p in params):
        return f"torch cannot fuse {name} when it is differentiable or has complex weights"
    if any(not has_plain_memory(torch_internals.local(p)) for p in params if p.grad is not None):
        return "fused kernels cannot take sparse or quantised weights"
    return None


@functools.cache
def _fuses_adagrad_on_cuda() -> bool:
    return torch_internals.has_cuda_kernel("_fused_adagrad_")


def _switch(optimizer: Optimizer, fused: bool, layers: list[Optimizer]) -> Undo:
    """The flags are set again before each update: groups may be added or loaded, and weights may thaw."""
    own_flags = [{key: group.get(key) for key in _FLAGS} for group in optimizer.param_groups]
    # A later group may be a copy of an earlier one, with our flags in it.
    default_flags = {key: optimizer.defaults.get(key) for key in _FLAGS}

    ready: dict[int, list[Any]] = {}  # by group: its layout when it was last found fit for the fused kernel

    def set_flags(group: Group, fuse: bool) -> None:
        group.update(fused=fuse, foreach=None if fuse else group.get("foreach"))

    def before_update() -> None:
        for number, group in enumerate(optimizer.param_groups):
            # Looking at every tensor in full would cost a GPU much of what the fused kernel saves.
            is_ready = fused and number in ready and ready[number] == _layout_of(optimizer, group)
            if fused and not is_ready:
                is_ready = not _why_not_fusable_group(optimizer, group) and _prepare(optimizer, group)
                ready.pop(number, None)
                if is_ready and (layout := _layout_of(optimizer, group)):
                    ready[number] = layout
            set_flags(group, is_ready)

    def restore_flags(groups: list[Group]) -> None:
        for group, flags in zip(groups, itertools.chain(own_flags, itertools.repeat(default_flags)), strict=False):
            group.update(flags)

    def undo() -> None:
        restore_flags(optimizer.param_groups)
        _place_steps(optimizer)

    def changes() -> Iterator[Undo]:
        yield undo
        for group in optimizer.param_groups:
            set_flags(group, fused)
        _place_steps(optimizer)
        yield _before_each_update(optimizer, before_update)
        # A checkpoint holds the project's own flags, so that it resumes without trainperf as it would have.
        for layer in filter(torch_internals.takes_hooks, layers):
            if layer.param_groups is optimizer.param_groups:  # SAM saves the groups of its base as its own
                yield layer.register_state_dict_post_hook(lambda _, saved: restore_flags(saved["param_groups"])).remove

    return undo_all(changes())


def _before_each_update(optimizer: Optimizer, prepare: Callable[[], None]) -> Undo:
    """Call `prepare` once a step's gradients are there. Under Lightning, the step's closure computes them."""

    def hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        is_positional = len(args) > 1  # the first is the optimizer
        closure = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure):
            prepare()
            return None

        def closure_then_prepare() -> Any:
            loss = closure()
            prepare()
            return loss

        if is_positional:
            return (args[0], closure_then_prepare, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_then_prepare}

    return optimizer.register_step_pre_hook(hook).remove


def _prepare(optimizer: Optimizer, group: Group) -> bool:
    """Make a group ready for the fused kernel. False if this one update needs the usual kernel."""
    params = [param for param in group["params"] if param.grad is not None]
    states = [optimizer.state.get(param, {}) for param in params]
    if not all(map(_is_like_its_weight, params, states)):
        return False
    ready = [_match_strides(param, state) for param, state in zip(params, states, strict=True)]
    for param, state in zip(params, states, strict=True):
        _place_step(state, param.device)
    # Fused SGD starts the momentum of all its weights at once, and cannot take in one whose first gradient is late.
    started = {state.get("momentum_buffer") is not None for state in states}
    return all(ready) and len(started) <= 1


def _layout_of(optimizer: Optimizer, group: Group) -> list[Any] | None:
    """While this stays the same, so does the answer of `_prepare`. None if it cannot tell."""
    layout: list[Any] = [group.get("differentiable")]
    for param in group["params"]:
        if (gradient := param.grad) is None:
            continue
        if type(param) is not torch.nn.Parameter or gradient.layout is not torch.strided:
            return None
        layout += param.data_ptr(), param.shape, param.stride(), param.dtype, gradient.stride(), gradient.dtype
        for value in optimizer.state.get(param, {}).values():
            layout.append((value.data_ptr(), value.stride()) if type(value) is torch.Tensor else type(value))
    return layout


def _is_like_its_weight(param: torch.Tensor, state: dict[str, Any]) -> bool:
    """Not so a sparse gradient, or a state that was loaded by hand or has outlived a cast or a change of size."""
    tensors = (param.grad, *map(state.get, _MOMENTS))
    kind = torch.strided, param.shape, param.dtype, param.device
    return all((each.layout, each.shape, each.dtype, each.device) == kind for each in tensors if each is not None)


def _match_strides(param: torch.Tensor, state: dict[str, Any]) -> bool:
    """Fused kernels walk raw memory, so a gradient and the state must have the strides of their weight."""

    def matched(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(param).copy_(tensor.detach())

    shape = param.shape
    for key, value in state.items():
        is_alike = isinstance(value, torch.Tensor) and value.shape == shape
        if is_alike and not _has_strides_of(value, param) and value.dtype == param.dtype:
            state[key] = matched(value)
    if (gradient := param.grad) is None or _has_strides_of(gradient, param):
        return True
    param.grad = matched(gradient)
    return _has_strides_of(param.grad, param)  # not if the weight is a slice with gaps


def _has_strides_of(tensor: torch.Tensor, param: torch.Tensor) -> bool:
    if tensor.is_sparse or tensor.stride() == param.stride():
        return True
    return all(size == 1 or a == b for size, a, b in zip(param.shape, tensor.stride(), param.stride(), strict=True))


def _is_image(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() in (4, 5) and value.layout == torch.strided


def _place_steps(optimizer: Optimizer) -> None:
    """Fused kernels read the count of steps on the weight's device, and the usual ones on the host."""
    for group in optimizer.param_groups:
        on_device = group.get("fused") or group.get("capturable")
        for param in group["params"]:
            _place_step(optimizer.state.get(param, {}), param.device if on_device else torch.device("cpu"))


def _place_step(state: dict[str, Any], device: torch.device) -> None:
    step = state.get("step")
    is_placed = isinstance(step, torch.Tensor) and step.dtype == torch.float32 and step.device == device
    if step is not None and not is_placed:
        state["step"] = torch.as_tensor(step, dtype=torch.float32, device=device)
