"""Run a step without leaving a trace, and say how two such runs differ."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.patch import override
from trainperf._utils.rng import global_random_state
from trainperf._utils.snapshot import Snapshot
from trainperf.integrations.lightning.splitting.pieces import with_tensors_copied
from trainperf.integrations.lightning.splitting.reports import Report

Values = dict[str, torch.Tensor]
_GRADIENT_ELEMENTS = 4096
# Gradients carry the rounding of two passes, and of sums that cancel.
_GRADIENT_MARGIN = 20
_MAX_DEPTH = 6


@dataclass
class Reading:
    """All that one run of a step computed, by name."""

    loss: float | None = None
    gradients: Values = field(default_factory=dict)
    logged: Values = field(default_factory=dict)
    returned: Values = field(default_factory=dict)
    kept: Values = field(default_factory=dict)  # in the module's attributes, such as a metric's counts
    collected: Values = field(default_factory=dict)  # in its lists, which the epoch's end is likely to join
    last_output: Values = field(default_factory=dict)  # of a layer, since an accuracy hides small changes


def read_step(module: Any, step: Callable[[Any], Any], batch: Any, training: bool) -> Reading:
    """The module's state and the random generators are put back, nothing is logged and `.grad` is left alone."""
    reading, report, before = Reading(), Report(0), Snapshot(module)
    with contextlib.ExitStack() as undo:
        undo.callback(before.restore)
        undo.callback(global_random_state(module.device))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        with contextlib.ExitStack() as running:
            running.callback(override(module, "log", report.logger(module.log)))
            if training:
                running.enter_context(DisableRandomness())  # dropout's masks follow the shape
            else:
                _watch_last_layer(running, module, reading)
            output = step(with_tensors_copied(batch))
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if training and torch.is_tensor(loss) and loss.numel() == 1:
                reading.loss, reading.gradients = loss.item(), _gradients(module, loss)
        reading.returned = _values("the output", output)
        for name, call in report.logged.items():
            reading.logged |= _values(name, call["value"])
        for name, value in before.changes().items():
            table = reading.collected if isinstance(value, list) else reading.kept
            table |= _values(name, value)
    return reading


def _watch_last_layer(undo: contextlib.ExitStack, module: nn.Module, reading: Reading) -> None:
    def keep(layer: nn.Module, args: Any, output: Any) -> None:
        reading.last_output = _values("the last layer's output", output)

    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            undo.enter_context(layer.register_forward_hook(keep))


def _gradients(module: nn.Module, loss: torch.Tensor) -> Values:
    """Some elements of each, and its norm. The loss alone says nothing while a head is still all zeros."""
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    is_sharded = any(map(torch_internals.is_sharded, module.parameters()))
    if is_sharded or not weights or not loss.requires_grad:  # FSDP reduces gradients only into `.grad`
        return {}
    try:
        gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    except RuntimeError:  # reentrant checkpointing allows only `backward`
        return {}
    sampled = {}
    for name, gradient in zip(weights, gradients, strict=True):
        if gradient is not None:
            flat = gradient.to_dense().flatten().real.float()
            sampled[name] = torch.cat([flat[:: len(flat) // _GRADIENT_ELEMENTS | 1], flat.norm()[None]])
    return sampled


def _values(name: str, value: Any, depth: int = _MAX_DEPTH) -> Values:
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not value.is_nested and not torch_internals.is_sharded(value)
        return {name: value.detach()} if is_plain else {}
    if isinstance(value, int | float | np.number | np.ndarray):
        return {name: torch.tensor(np.array(value, float))} if np.asarray(value).dtype.kind in "biuf" else {}
    if isinstance(value, list) and value and all(isinstance(member, int | float) for member in value):
        return _values(name, np.array(value, float))
    if not depth or not isinstance(value, Mapping | list | tuple):
        return {}
    found: Values = {}
    for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
        found |= _values(f"{name}.{key}", member, depth - 1)
    return found


def change_in_training(whole: Reading, cut: Reading, tolerance: float) -> str | None:
    """How the cut changes what the weights learn, if it does."""
    if whole.loss is None or cut.loss is None or not math.isclose(whole.loss, cut.loss, rel_tol=tolerance):
        return f"the loss goes from {whole.loss:.6g} to {math.nan if cut.loss is None else cut.loss:.6g}"
    if whole.gradients.keys() != cut.gradients.keys():
        return "other weights get a gradient"
    if not whole.gradients:
        return None
    error = _error(torch.cat(list(whole.gradients.values())), torch.cat(list(cut.gradients.values())))
    return (
        f"the gradients change by {error:.2g} of their size" if error > min(0.1, _GRADIENT_MARGIN * tolerance) else None
    )


def other_shape(whole: Values, cut: Values) -> str | None:
    """The name of a value that runs along the sequence."""
    return next((name for name in whole if name not in cut or whole[name].shape != cut[name].shape), None)


def other_value(whole: Values, cut: Values, tolerance: float) -> str | None:
    """The name of a value that keeps its shape and changes."""
    alike = (name for name in whole if name in cut and whole[name].shape == cut[name].shape)
    return next((name for name in alike if _error(whole[name], cut[name]) > _GRADIENT_MARGIN * tolerance), None)


def _error(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = (tensor.real.float().nan_to_num(0, 0, 0) for tensor in (first, second))
    return float((first - second).norm()) / (float(first.norm()) or 1)
