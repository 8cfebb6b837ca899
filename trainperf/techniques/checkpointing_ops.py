"""`checkpointing=ops`: recompute the results of cheap operators, such as norms and activations, instead of saving them.

Compiled code gets this from torch's selective checkpointing. In eager mode that runs the block's Python a second time
and sends each operator through a dispatch mode, which on a small model costs more than the operators do. So here a
tensor's operator is read from its autograd node, whose operands autograd saves anyway. The block runs only once.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from trainperf._utils import torch_internals
from trainperf._utils.snapshot_entries import same

_aten = torch.ops.aten
_COSTLY = [getattr(_aten, name).default for name in torch_internals.COSTLY_OPERATORS if hasattr(_aten, name)]
# A `context_fn` for torch's `checkpoint`.
keep_costly_results = functools.partial(create_selective_checkpoint_contexts, _COSTLY)

# A longer chain of operators would be computed again for each of its links.
_MAX_CHAIN = 8
# A checked call recomputes each result at once and compares it. That is a block's first call, and one in this many.
_CHECK_EVERY = 100
# A node, and which of its outputs.
Edge = tuple[Any, int]


@dataclass(frozen=True)
class _Operator:
    """`compute` takes the operands and then the options, each named as the node names what it saves."""

    compute: Callable[..., torch.Tensor]
    operands: tuple[str, ...] = ("self",)
    options: tuple[str, ...] = ()


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, eps: float) -> torch.Tensor:
    if training:  # the statistics must not move a second time
        mean = variance = None
    return functional.batch_norm(x, mean, variance, weight, bias, training, 0.0, eps)


_BATCH_NORM = "input", "weight", "bias", "running_mean", "running_var"
_OPERATORS = {
    "GeluBackward0": _Operator(lambda x, form: functional.gelu(x, approximate=form), options=("approximate",)),
    "SiluBackward0": _Operator(functional.silu),
    "MishBackward0": _Operator(functional.mish),
    "HardswishBackward0": _Operator(functional.hardswish),
    "SoftplusBackward0": _Operator(functional.softplus, options=("beta", "threshold")),
    "LeakyReluBackward0": _Operator(functional.leaky_relu, options=("negative_slope",)),
    "HardtanhBackward0": _Operator(functional.hardtanh, options=("min_val", "max_val")),
    "ReluBackward0": _Operator(torch.relu),
    "SigmoidBackward0": _Operator(torch.sigmoid),
    "TanhBackward0": _Operator(torch.tanh),
    "PowBackward0": _Operator(torch.pow, options=("exponent",)),
    "MulBackward0": _Operator(torch.mul, ("self", "other")),
    "ToCopyBackward0": _Operator(lambda x, dtype: x.to(dtype), options=("dtype",)),  # autocast's casts
    "NativeDropoutBackward0": _Operator(lambda x, mask, p: x * mask * (1 / (1 - p)), ("input", "result1"), ("p",)),
    "NativeLayerNormBackward0": _Operator(
        lambda x, weight, bias, shape, eps: functional.layer_norm(x, shape, weight, bias, eps),
        ("input", "weight", "bias"),
        ("normalized_shape", "eps"),
    ),
    "NativeGroupNormBackward0": _Operator(
        lambda x, weight, bias, groups, eps: functional.group_norm(x, groups, weight, bias, eps),
        ("input", "weight", "bias"),
        ("group", "eps"),
    ),
    "FusedRmsNormBackward0": _Operator(
        lambda x, weight, shape, eps: functional.rms_norm(x, shape, weight, eps),
        ("input", "weight"),
        ("normalized_shape", "eps"),
    ),
    "NativeBatchNormBackward0": _Operator(_batch_norm, _BATCH_NORM, ("training", "eps")),
    "CudnnBatchNormBackward0": _Operator(_batch_norm, _BATCH_NORM, ("training", "epsilon")),
}
_MAY_BE_IN_PLACE = ("ReluBackward0", "SiluBackward0", "HardswishBackward0", "HardtanhBackward0")


class _Stored:
    """A tensor that stays in memory. Under hooks, autograd no longer checks it for changes in place."""

    operators = 0

    def __init__(self, tensor: torch.Tensor, call: object) -> None:
        self.tensor, self.version, self.call = tensor.detach(), torch_internals.version_of(tensor), call

    def value(self) -> torch.Tensor:
        if torch_internals.version_of(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.tensor.dtype} tensor of shape {list(self.tensor.shape)}"
            )
        return self.tensor

    read = value


class _Computation:
    """An operator and its arguments. It refers to no autograd node, which would make a reference cycle."""

    def __init__(self, compute: Callable[..., torch.Tensor], arguments: list[Any], call: object) -> None:
        self.compute, self.arguments, self.call = compute, arguments, call
        self.operators: int = 1 + sum(each.operators for each in arguments if isinstance(each, _PACKED))
        self.readers = 0
        self._shared: torch.Tensor | None = None

    def value(self) -> torch.Tensor:
        if self._shared is not None:
            return self._shared
        return self.compute(*[each.value() if isinstance(each, _PACKED) else each for each in self.arguments])

    def read(self) -> torch.Tensor:
        """Computed once for all the nodes that saved it, as the query, key and value layers do."""
        tensor = self.value()
        self.readers -= 1
        self._shared = tensor if self.readers > 0 else None
        return tensor


class _Recomputed:
    """One node's view of a computation's result."""

    def __init__(self, computation: _Computation, tensor: torch.Tensor, base: torch.Tensor) -> None:
        self.computation, self.call, self.operators = computation, computation.call, computation.operators
        self.base_strides, self.view = base.stride(), (tensor.shape, tensor.stride(), tensor.storage_offset())
        computation.readers += 1

    def value(self) -> torch.Tensor:
        return self._viewed(self.computation.value())

    def read(self) -> torch.Tensor:
        return self._viewed(self.computation.read())

    def _viewed(self, base: torch.Tensor) -> torch.Tensor:
        if base.stride() != self.base_strides:
            base = base.new_empty_strided(base.shape, self.base_strides).copy_(base)
        return base.as_strided(*self.view)


_PACKED = (_Stored, _Computation, _Recomputed)


def _unpack(packed: _Stored | _Recomputed) -> torch.Tensor:
    return packed.read()  # autograd gives it its place in the graph


class OperatorRecomputation:
    """The state of `checkpointing=ops` for one block."""

    def __init__(self, block: nn.Module) -> None:
        self.calls = 0
        self.has_saved = self.disabled = False
        # The kinds of node whose computation once gave other values, as after a write through `.data`.
        self.inexact: set[str] = set()
        # Most norms' nodes do not keep this. A wrong one shows in the first call.
        values = (getattr(layer, "eps", None) for layer in block.modules())
        self.eps = next((value for value in values if isinstance(value, float)), 1e-5)

    def hooks(self) -> "_PackHooks":
        """The context for one call."""
        self.calls += 1
        return _PackHooks(self, is_checked=self.calls % _CHECK_EVERY == 1)


class _PackHooks(saved_tensors_hooks):
    def __init__(self, block: OperatorRecomputation, is_checked: bool) -> None:
        super().__init__(self._pack, _unpack)
        self.block, self.is_checked = block, is_checked
        # Only what this call saved is used: by the backward pass, another block's weights may be sharded again.
        self.call = object()
        self.known: dict[Edge, _Stored | _Computation] = {}

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.known.clear()  # each saved tensor holds these hooks

    def _pack(self, tensor: torch.Tensor) -> _Stored | _Recomputed:
        base = torch_internals.base_of(tensor)
        node = base.grad_fn
        if node is None or type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return _Stored(tensor, self.call)
        edge = node, base.output_nr
        whole = self.known.get(edge) or self._checked_computation(base, edge) or _Stored(base, self.call)
        self.known[edge] = whole
        if isinstance(whole, _Stored) or tensor.dtype != base.dtype or not _is_as_computed(base):
            return _Stored(tensor, self.call)
        self.block.has_saved = True
        return _Recomputed(whole, tensor, base)

    def _checked_computation(self, tensor: torch.Tensor, edge: Edge) -> _Computation | None:
        if edge[0].name() in self.block.inexact or not (computation := self._computation(edge, tensor.dtype)):
            return None
        if self.is_checked:
            with torch.no_grad():
                is_exact = same(computation.value(), tensor.detach())
            if not is_exact:
                self.block.inexact.add(edge[0].name())
                return None
        return computation

    def _computation(
        self, edge: Edge, dtype: torch.dtype | None = None, depth: int = _MAX_CHAIN
    ) -> _Computation | None:
        node, output = edge
        operator = _OPERATORS.get(node.name())
        if operator is None or output or not depth:
            return None
        try:
            arguments = [self._operand(node, slot, name, depth) for slot, name in enumerate(operator.operands)]
        except LookupError:
            return None
        for name in operator.options:
            unsaved = {"dtype": dtype, "eps": self.block.eps}.get(name)
            arguments.append(torch_internals.saved_option(node, name, unsaved))
            if arguments[-1] is None:
                return None
        computation = _Computation(operator.compute, arguments, self.call)
        return computation if computation.operators <= _MAX_CHAIN else None

    def _operand(self, node: Any, slot: int, name: str, depth: int) -> Any:
        """What the node saved, or else what gives the same values. Raises LookupError if there is neither."""
        saved = torch_internals.saved_operand(node, name)
        if isinstance(saved, _PACKED) and saved.call is self.call:
            return saved
        if torch.is_tensor(saved) and not saved.dim() and saved.is_cpu and not saved.requires_grad:
            return saved.item()  # a Python number, which hooks are not shown
        edges = node.next_functions
        source, output = edges[slot] if slot < len(edges) else (None, 0)
        if saved is None and source is not None:
            if slot and hasattr(source, "variable"):  # a weight, such as BatchNorm's bias
                return _Stored(source.variable, self.call)
            if found := self.known.get((source, output)) or self._computation((source, output), depth=depth - 1):
                return found
        elif saved is None and slot and torch_internals.can_save(node, name):  # a layer without that weight
            return None
        raise LookupError(name)


def _is_as_computed(tensor: torch.Tensor) -> bool:
    """A change in place outside autograd leaves the tensor its node. An activation in place gives it a new one."""
    changes = torch_internals.version_of(tensor)
    return not changes or (changes == 1 and tensor.grad_fn is not None and tensor.grad_fn.name() in _MAY_BE_IN_PLACE)
