"""A plain loop has no step function, so one is made of the calls of the model that a real batch has made.

Its batch is a list: the arguments of each call by name, and last the numbers of the samples. Whoever cuts the batch
down cuts those numbers too, and so each output still meets its own rows of the gradient that came back to it.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.patch import override
from trainperf._utils.tree import tensors_in

Inputs = dict[str, Any]
IGNORED = -100  # a label


@dataclass(eq=False, slots=True)
class RecordedCall:
    """One outermost call of a module, or of a step function around it."""

    module: nn.Module
    function: Callable[..., Any]
    positional: int  # how many of its inputs are
    has_grad: bool
    autocast: torch.dtype | None = None
    # The outputs that the loss depends on, by position among the tensors returned, with their gradients if known.
    # For the logits of a cross-entropy over many classes, the labels stand for the gradient.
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


@dataclass(eq=False)
class RepeatedCalls:
    """The function of a `Step`. Its loss has the gradients that the script's own loss had."""

    calls: list[RecordedCall]
    samples: int
    device: str
    script_autocasts: bool
    offset: float = 0.0  # gives the loss its real size, by which a change in it is judged

    def __call__(self, batch: list[Any]) -> torch.Tensor | None:
        *inputs, rows = batch
        used: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        for call, arguments in zip(self.calls, inputs, strict=True):
            with call.as_it_was(self.device, self.script_autocasts):
                outputs = dict(enumerate(tensors_in(call.run(dict(arguments)))))
            gradients = dict.fromkeys(outputs) if call.gradients is None else call.gradients
            used += [(outputs[i], gradients[i]) for i in gradients if i in outputs and outputs[i].requires_grad]
        if len(used) == 1 and not used[0][0].dim():  # the model's own loss
            return used[0][0]
        with torch.enable_grad():
            terms = [self._term(output, gradient, rows) for output, gradient in used]
            return sum(terms[1:], terms[0] + self.offset) if terms else None

    def _term(self, output: torch.Tensor, gradient: torch.Tensor | None, rows: Any) -> torch.Tensor:
        share = 1.0
        for dim, sizes in enumerate(zip(gradient.shape, output.shape, strict=False) if gradient is not None else ()):
            if gradient is not None and rows is not None and sizes == (self.samples, len(rows)):
                gradient, share = gradient.index_select(dim, rows.to(gradient.device)), len(rows) / self.samples
        if gradient is not None and gradient.dtype == torch.long and gradient.numel() >= output.shape[:-1].numel():
            labels = gradient.flatten()[: output.shape[:-1].numel()]
            total = nn.functional.cross_entropy(output.reshape(-1, output.shape[-1]), labels, reduction="sum")
            return total / (labels != IGNORED).sum().clamp(min=1)
        if gradient is not None and gradient.shape == output.shape:
            return (output * gradient).sum() / share
        # Nothing is known of what the script does with it, so each element counts.
        output = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
        weights = torch.arange(output.numel(), device=output.device).cos() / max(1, output.numel()) ** 0.5
        return (output * weights.view(output.shape)).sum()
