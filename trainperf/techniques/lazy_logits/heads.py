"""Find the large output layers, and have them return lazy logits for as long as that pays."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn import functional

from trainperf._utils import torch_internals
from trainperf._utils.intercept import intercept
from trainperf._utils.lazy_tensor import LazyTensor
from trainperf._utils.patch import Undo, override, undo_all
from trainperf._utils.torch_internals import has_dispatch_mode
from trainperf.errors import NoEffect
from trainperf.techniques.eager import why_not_eager
from trainperf.techniques.lazy_logits.loss import Projection
from trainperf.techniques.lazy_logits.tensor import LogitsFamily, Usage, lazy_linear

if TYPE_CHECKING:
    from trainperf.core.run import Run

_KEY = "lazy_logits"
_MIN_CLASSES = 1000
# With more labels than this, only chunks can gain anything.
_DENSE_LABELS = 0.9
_LONGEST_PAUSE = 1000
# Logits that are still around after so many more calls are being collected, each with its copy of the weight.
_CALLS_TO_OUTLIVE = 4


def lazy_logits(run: Run) -> Undo:
    if reason := why_not_eager(run):
        raise NoEffect(reason)
    heads = [_Head(run, layer) for layer in _output_layers(run.model)]
    if not heads:
        raise NoEffect(f"the model has no output layer with {_MIN_CLASSES:,} classes or more")

    @contextlib.contextmanager
    def original() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for head in heads:
                undo.callback(override(head, "is_suspended", True))
            yield

    run.guard.compare(_KEY, original)
    return undo_all(intercept(head.layer, head.forward) for head in heads)


def _output_layers(model: nn.Module) -> list[nn.Linear]:
    """Wide layers whose result no sibling takes, as that of an MLP's first layer is, whole or as two gated halves."""
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    tables = [
        (layer.num_embeddings, layer.embedding_dim) for layer in model.modules() if isinstance(layer, nn.Embedding)
    ]
    vocabulary, width = max(tables, default=(0, 0))
    inner = {layer.in_features * parts for layer in linears for parts in (1, 2, 3)} - {vocabulary}
    wide = [layer for layer in linears if layer.out_features > max(_MIN_CLASSES - 1, layer.in_features, width)]
    return [layer for layer in wide if layer.out_features not in inner and _computes_a_product(layer)]


def _computes_a_product(layer: nn.Linear) -> bool:
    """False for a subclass or a patch that does more, as a quantised or offloaded layer does."""
    forward = vars(layer).get("forward", type(layer).forward)
    function = getattr(forward, "func", None) or getattr(forward, "__func__", forward)
    is_ours = str(getattr(function, "__module__", "")).startswith("trainperf.")
    return type(layer).forward is nn.Linear.forward and (is_ours or function is nn.Linear.forward)


class _Head:
    """Training and evaluation are judged apart. After calls that gained nothing, it pauses for ever longer."""

    def __init__(self, run: Run, layer: nn.Linear) -> None:
        self.run, self.layer, self.is_suspended = run, layer, False
        self._latest: dict[bool, Usage] = {}
        self._recent: deque[weakref.ref[LogitsFamily]] = deque()
        self._failures, self._pauses = Counter[bool](), Counter[bool]()
        self._has_gained, self._waste = False, ""

    def forward(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_suspended or len(args) != 1 or kwargs:
            return original(*args, **kwargs)
        return self.linear(args[0], self.layer.weight, self.layer.bias)

    def linear(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        """A tensor subclass is asked first, so that one which holds only the real tokens can pass those on."""
        if torch.overrides.has_torch_function_unary(hidden):
            return torch.overrides.handle_torch_function(self.linear, (hidden,), hidden, weight, bias)
        inputs = [each for each in (hidden, weight, bias) if each is not None]
        dtype = _product_dtype(inputs) if self._can_be_lazy(hidden) else None
        is_training = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        # The guard's replays run under a dispatch mode, and may use the logits as the real step does not.
        is_real = not has_dispatch_mode()
        if dtype is None or (is_real and self._pauses_now(is_training)):
            return functional.linear(hidden, weight, bias)
        family = LogitsFamily(Usage(is_training, self._report if is_real else lambda _: None))
        if is_real:
            self._latest[is_training] = family.usage
            self._recent.append(weakref.ref(family))
        # Copies, since the logits may be read after an update. Under autocast they are the casts that it makes anyway.
        copies = [each.to(dtype, copy=True, memory_format=torch.contiguous_format) for each in inputs]
        projection = Projection(copies[0].flatten(0, -2), copies[1], None if bias is None else copies[2])
        return lazy_linear(projection, hidden.shape[:-1] + weight.shape[:1], family)

    def _can_be_lazy(self, hidden: Any) -> bool:
        if not isinstance(hidden, torch.Tensor) or hidden.dim() < 2 or hidden.is_nested:
            return False
        width = self.layer.in_features
        # For a few rows, as in generation, the copy of the weight would cost more than their logits.
        is_large = hidden.shape[-1] == width and hidden.shape[:-1].numel() > max(1, width // 8)
        return is_large and not (torch_internals.is_being_checkpointed() or torch_internals.in_function_transform())

    def _pauses_now(self, is_training: bool) -> bool:
        usage = self._latest.pop(is_training, None)
        if len(self._recent) > _CALLS_TO_OUTLIVE and (old := self._recent.popleft()()):
            old.make_ordinary()
            if usage and old.usage.is_training == is_training:
                usage.was_read |= old.usage.was_read
        if usage and _why_no_gain(usage):
            self._report(usage)
            self._failures[is_training] += 1
            self._pauses[is_training] = min(4 ** min(self._failures[is_training], 9) - 4, _LONGEST_PAUSE)
        elif usage and usage.chunks:
            self._failures[is_training] = 0
            self._has_gained |= is_training
        self._pauses[is_training] -= 1
        return self._pauses[is_training] >= 0

    def _report(self, usage: Usage) -> None:
        ledger = self.run.ledger
        if _KEY in ledger.switched_off or usage.is_training != self.run.adapter.is_training:
            return
        if reason := _why_no_gain(usage):
            if not self._has_gained and ledger.waste.get(_KEY) in (None, self._waste):
                ledger.waste.pop(_KEY, None)
                ledger.skip(_KEY, reason)
            return
        if _KEY in ledger.no_effect:
            ledger.resume(_KEY)
        is_sparse = usage.labelled < _DENSE_LABELS
        waste = f"{1 - usage.labelled:.0%} of the logits have no label" if is_sparse else "all logits are held at once"
        ledger.waste[_KEY] = self._waste = waste


def _why_no_gain(usage: Usage) -> str | None:
    if usage.had_full_backward:
        return "the loss is not, or not only, a cross-entropy of the logits"
    if usage.is_read_in_vain:
        return "the step reads all the logits"
    if usage.chunks == 1 and usage.labelled >= _DENSE_LABELS:
        return "nearly all the logits have labels, and chunks would save nothing"
    return None


def _product_dtype(inputs: list[torch.Tensor]) -> torch.dtype | None:
    """The dtype in which `linear` would compute. None unless all are plain tensors that it would take."""
    device = inputs[0].device
    for each in inputs:
        is_known = type(each) in (torch.Tensor, nn.Parameter) or isinstance(each, LazyTensor)
        is_plain = is_known and each.layout == torch.strided
        if not (is_plain and each.is_floating_point() and each.device == device and not each.is_meta):
            return None
    dtypes = {each.dtype for each in inputs}
    if torch.is_autocast_enabled(device.type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device.type)
    return dtypes.pop() if len(dtypes) == 1 else None
