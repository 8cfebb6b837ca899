"""Record the calls of one batch, with copies of their inputs and the gradients that come back to their outputs."""

import contextlib
import functools
import math
from collections.abc import Collection
from typing import Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.step import copy_batch
from trainperf._utils.tree import tensors_in
from trainperf.integrations.torch.calls import IGNORED, Inputs, RecordedCall

_MAX_CALLS = 512
# From so many classes on, the labels are kept in place of a gradient of the size of the logits.
_MANY_CLASSES = 1000


class CallRecording:
    def __init__(self, used_before: list[Collection[int]]) -> None:
        """`used_before` has, for each call of an earlier batch, the outputs that its loss depended on."""
        self.calls: list[RecordedCall] = []
        self.inputs: list[Inputs] = []
        self.is_complete, self.has_second_derivative = True, False
        self._used_before = used_before
        self._nodes: dict[RecordedCall, dict[int, Any]] = {}  # those that made its outputs
        self._arrived: dict[tuple[RecordedCall, int], torch.Tensor] = {}
        self._values: dict[tuple[RecordedCall, int], torch.Tensor] = {}
        self._hooks = contextlib.ExitStack()

    def add(self, call: RecordedCall, inputs: Inputs) -> bool:
        """Before the call, which may change its inputs. False if it cannot be recorded."""
        try:
            with torch.inference_mode(False):
                copied = copy_batch(inputs) if len(self.calls) < _MAX_CALLS else None
        except Exception:  # an argument of the project's own class may refuse
            copied = None
        if copied is None:
            self.is_complete = False
            return False
        call.modes = {layer: layer.training for layer in call.module.modules()}
        self.calls.append(call)
        self.inputs.append(copied)
        return True

    def watch(self, call: RecordedCall, output: Any) -> None:
        number = len(self.calls) - 1
        used_before = self._used_before[number] if number < len(self._used_before) else ()
        call.gradients, self._nodes[call] = {}, {}
        for position, tensor in enumerate(tensors_in(output)):
            if type(tensor) is not torch.Tensor and position in used_before and tensor.requires_grad:
                call.gradients[position] = None  # it is lazy, and has no graph to follow
            elif type(tensor) is torch.Tensor and tensor.grad_fn and not tensor.is_nested:
                self._nodes[call][position], self._values[call, position] = tensor.grad_fn, tensor.detach()
            else:
                continue
            self._hooks.enter_context(tensor.register_hook(functools.partial(self._add_gradient, (call, position))))

    def before_backward(self, roots: Any) -> None:
        """An output that only feeds another, as logits feed a model's own loss, is not one that the script uses."""
        for call, nodes in self._nodes.items():
            ends = set(nodes.values())
            reached = _reached([tensor.grad_fn for tensor in tensors_in(roots)], ends) if len(ends) > 1 else ends
            assert call.gradients is not None
            call.gradients |= {position: None for position, node in nodes.items() if node in reached}
            for position in nodes.keys() - call.gradients.keys():
                self._values.pop((call, position), None)

    def drop_unused_calls(self) -> None:
        """Those to which no gradient came back, although one could have, as when a script tries its model out."""
        used = {call for call, _ in self._arrived}
        kept = [i for i, call in enumerate(self.calls) if call in used or not (used and self._nodes.get(call))]
        self.calls, self.inputs = [self.calls[i] for i in kept], [self.inputs[i] for i in kept]

    def finish(self, loss: float, scale: float) -> float:
        """Give each call its gradients, without loss scaling. Returns the offset for `RepeatedCalls`."""
        for call in self.calls:
            found: dict[int, torch.Tensor | None] = {}
            for position in list(call.gradients or self._nodes.get(call, {})):
                if (gradient := self._arrived.get((call, position))) is None:
                    continue
                if gradient.dtype == torch.long:
                    found[position], loss = gradient, math.nan
                elif not gradient.is_complex() and gradient.isfinite().all() and gradient.any():
                    found[position] = gradient = gradient / scale
                    loss -= float((self._values.get((call, position), 0) * gradient).sum())
                else:
                    found[position] = None
            call.gradients = found
        if not any(call.gradients for call in self.calls):
            for call in self.calls:
                call.gradients = None
        self.close()
        return loss if math.isfinite(loss) else 0.0

    def close(self) -> None:
        self._hooks.close()
        self._nodes, self._arrived, self._values = {}, {}, {}

    def _add_gradient(self, place: tuple[RecordedCall, int], gradient: torch.Tensor | None) -> None:
        if gradient is None or gradient.layout != torch.strided or torch_internals.in_function_transform():
            return
        self.has_second_derivative |= torch.is_grad_enabled()  # as under `create_graph=True`
        (call, position), before, gradient = place, self._arrived.get(place), gradient.detach()
        if (call.gradients and position not in call.gradients) or (before is not None and before.dtype == torch.long):
            return
        if before is None and (labels := _labels_behind(gradient)) is not None:
            self._arrived[place] = labels
            self._values.pop(place, None)
        else:
            wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
            self._arrived[place] = wide if before is None else before + wide


def _labels_behind(gradient: torch.Tensor) -> torch.Tensor | None:
    """A cross-entropy's gradient is negative only at the label of each row, and zero in a row that has none."""
    if gradient.dim() < 2 or gradient.shape[-1] < _MANY_CLASSES or not gradient.is_floating_point():
        return None
    lowest, labels = gradient.min(-1)
    is_one_class = all((part < 0).sum(-1).max() <= 1 for part in gradient.chunk(8) if part.numel())
    return labels.where(lowest < 0, IGNORED) if is_one_class and (lowest < 0).any() else None


def _reached(roots: list[Any], ends: set[Any]) -> set[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += () if node in ends else (source for source, _ in node.next_functions)
    return seen & ends
