"""A plain loop has no step function, so one is made of the calls of the model that a real batch has made.

Its batch is a list: the arguments of each call by name, and last the numbers of the samples. Whoever cuts the batch
down cuts those numbers too, and so each output still meets its own rows of the gradient that came back to it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.patch import override
from trainperf._utils.step import copy_batch
from trainperf._utils.tree import tensors_in

Inputs = dict[str, Any]


@dataclass(eq=False, slots=True)
class Call:
    """One outermost call of a module, or of a step function around it."""

    module: nn.Module
    function: Callable[..., Any]
    positional: int  # how many of its inputs are
    has_grad: bool
    autocast: torch.dtype | None = None
    # The outputs that the loss depends on, by position among the tensors returned, with their gradients if known.
    gradients: dict[int, torch.Tensor | None] | None = None
    modes: dict[nn.Module, bool] = field(default_factory=dict)  # `training`, of each layer

    def run(self, inputs: Inputs) -> Any:
        if not self.positional:
            return self.function(**inputs)
        items = list(inputs.items())
        return self.function(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    @contextlib.contextmanager
    def as_it_was(self, device: str, script_autocasts: bool) -> Iterator[None]:
        """Whoever replays it decides whether there is autocast, and this where there was none."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.set_grad_enabled(self.has_grad))
            if script_autocasts and not self.autocast:
                undo.enter_context(torch.autocast(device, enabled=False))
            elif script_autocasts and not torch.is_autocast_enabled(device):  # Accelerate enters it within `forward`
                undo.callback(override(torch, "set_autocast_enabled", lambda *_: None))
            for layer in (layer for layer, mode in self.modes.items() if layer.training != mode):
                undo.callback(override(layer, "training", self.modes[layer]))
            for layer in self.module.modules():
                if isinstance(layer, nn.parallel.DistributedDataParallel):
                    undo.enter_context(layer.no_sync())
            yield


def parameter_names(module: nn.Module) -> list[str]:
    """A mask is often known only by its name."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(torch_internals.uncompiled(module).forward).parameters.values()
        return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return []


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    if not args:
        return kwargs
    if len(args) > len(names):
        names = [*names, *(f"*{position}" for position in range(len(names), len(args)))]
    return dict(zip(names, args, strict=False), **kwargs)


def make_batch(inputs: list[Inputs], samples: int) -> list[Any]:
    can_be_cut = any(not tensor.is_nested and samples in tensor.shape for tensor in tensors_in(inputs))
    return [*inputs, torch.arange(samples) if can_be_cut else None]


def own_loss(output: Any, used: Collection[int] | None) -> torch.Tensor | None:
    """The scalar that the model has computed, if the script's loss depends on nothing else."""
    if used is None or len(used) != 1:
        return None
    loss = next((tensor for position, tensor in enumerate(tensors_in(output)) if position in used), None)
    return loss if type(loss) is torch.Tensor and not loss.dim() else None


@dataclass(eq=False)
class RepeatedCalls:
    """The function of a `Step`. Its loss has the gradients that the script's own loss had."""

    calls: list[Call]
    samples: int
    device: str
    script_autocasts: bool
    offset: float = 0.0  # gives the loss its real size, by which a change in it is judged

    def __call__(self, batch: list[Any]) -> dict[str, Any]:
        *inputs, rows = batch
        terms, returned = [], []
        for call, arguments in zip(self.calls, inputs, strict=True):
            with call.as_it_was(self.device, self.script_autocasts):
                output = call.run(dict(arguments))
            returned.append(tensors := list(tensors_in(output)))
            if len(self.calls) == 1 and (loss := own_loss(output, call.gradients)) is not None:
                return {"loss": loss, "outputs": returned}
            used = dict.fromkeys(range(len(tensors))) if call.gradients is None else call.gradients
            with torch.enable_grad():
                for position, gradient in used.items():
                    if position < len(tensors) and (tensor := tensors[position]).requires_grad:
                        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
                        terms.append((tensor * self._weights(tensor, gradient, rows)).sum())
        with torch.enable_grad():
            return {"loss": sum(terms) + self.offset if terms else None, "outputs": returned}

    def _weights(self, output: torch.Tensor, gradient: torch.Tensor | None, rows: Any) -> torch.Tensor:
        if gradient is not None and rows is not None and gradient.dim() == output.dim():
            for dim, sizes in enumerate(zip(gradient.shape, output.shape, strict=True)):
                if sizes == (self.samples, len(rows)) and len(rows) < self.samples:
                    gradient = gradient.index_select(dim, rows.to(gradient.device)) * (self.samples / len(rows))
        if gradient is not None and gradient.shape == output.shape:
            return gradient
        # Nothing is known of what the script does with it, so each element counts.
        count = output.numel()
        return (torch.arange(count, device=output.device).cos() / max(1, count) ** 0.5).view(output.shape)


class Recording:
    """The calls of one batch, with copies of their inputs and the gradients that come back to their outputs."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.inputs: list[Inputs] = []
        self._outputs: dict[Call, dict[int, tuple[Any, torch.Tensor]]] = {}  # the node that made each, and its value
        self._arrived: dict[tuple[Call, int], torch.Tensor] = {}
        self._hooks = contextlib.ExitStack()

    def add(self, call: Call, inputs: Inputs) -> None:
        """Before the call, which may change its inputs."""
        call.modes = {layer: layer.training for layer in call.module.modules()}
        with torch.inference_mode(False):
            self.inputs.append(copy_batch(inputs))
        self.calls.append(call)

    def watch(self, call: Call, output: Any) -> None:
        call.gradients, self._outputs[call] = {}, {}
        for position, tensor in enumerate(tensors_in(output)):
            if type(tensor) is not torch.Tensor:  # looking at a lazy one would compute it
                continue
            if tensor.grad_fn is not None and tensor.layout == torch.strided and not tensor.is_nested:
                self._outputs[call][position] = tensor.grad_fn, tensor.detach()
                self._hooks.enter_context(tensor.register_hook(functools.partial(self._add_gradient, call, position)))

    def before_backward(self, roots: Any) -> None:
        """An output that only feeds another, as logits feed a model's own loss, is not one that the script uses."""
        nodes = [tensor.grad_fn for tensor in tensors_in(roots)]
        for call, outputs in self._outputs.items():
            ends = {node for node, _ in outputs.values()}
            reached = _reached(nodes, ends) if len(ends) > 1 else ends
            assert call.gradients is not None
            call.gradients |= {position: None for position, (node, _) in outputs.items() if node in reached}

    def finish(self, loss: float, scale: float) -> float:
        """Give each call its gradients, without loss scaling. Returns the offset for `RepeatedCalls`."""
        for call in self.calls:
            found: dict[int, torch.Tensor | None] = {}
            for position in list(call.gradients or self._outputs.get(call, {})):
                if (gradient := self._arrived.get((call, position))) is not None:
                    is_known = not gradient.is_complex() and bool(gradient.isfinite().all() and gradient.any())
                    found[position] = gradient / scale if is_known else None
                    loss -= float((self._outputs[call][position][1] * gradient).sum()) / scale if is_known else 0
            call.gradients = found
        if not any(call.gradients for call in self.calls):
            for call in self.calls:
                call.gradients = None
        self.close()
        return loss if abs(loss) < float("inf") else 0.0

    def close(self) -> None:
        self._hooks.close()
        self._outputs.clear()
        self._arrived.clear()

    def _add_gradient(self, call: Call, position: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided and not torch_internals.in_function_transform():
            wide = gradient.detach().to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
            before = self._arrived.get((call, position))
            self._arrived[call, position] = wide if before is None else before + wide


def _reached(roots: list[Any], ends: set[Any]) -> set[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += () if node in ends else (source for source, _ in node.next_functions)
    return seen & ends
