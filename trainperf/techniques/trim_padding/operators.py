"""The operations that can do without the padded positions of their operands."""

import functools
from typing import Any

import torch

from trainperf._utils.tree import tensors_in
from trainperf.techniques.trim_padding.packed import (
    Args,
    Function,
    Kwargs,
    Packed,
    ReadsPadding,
    joined,
    name_of,
    pick,
    rearranged,
)

# They treat each element apart, and their other arguments are no operands.
_UNARY = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda"}
_UNARY |= {"contiguous", "clone", "detach", "dropout", "gelu", "relu", "silu", "leaky_relu", "elu", "log_sigmoid"}
# Beside those that torch tags as pointwise.
_ELEMENTWISE = {"masked_fill", "where", "invert", "and", "or", "xor", "rand", "truediv", "radd", "rmul", "rsub", "rdiv"}
_LOSSES = {
    "kl_div",
    "huber_loss",
    "binary_cross_entropy_with_logits",
    "binary_cross_entropy",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
}
# By the position of their argument `dim`.
_ALONG_A_DIM = dict.fromkeys(("softmax", "log_softmax", "logsumexp", "argmax", "argmin", "amax", "amin"), 1)
_ALONG_A_DIM |= dict.fromkeys(("sum", "mean", "max", "min", "std", "var", "gather"), 1)
_ALONG_A_DIM |= dict.fromkeys(("topk", "norm", "normalize"), 2)
_REARRANGING = {"getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute"}
_REARRANGING |= {"movedim", "swapaxes", "select", "narrow", "split", "chunk", "unbind", "view_as", "reshape_as"}
_REARRANGING |= {"index_select", "masked_select", "gather", "take_along_dim"}
_PRODUCTS = {"mm", "bmm", "matmul", "rmatmul", "einsum"}
# Nodes of the autograd graph.
_KEEPING_ZEROS = ("View", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Permute", "ToCopy", "Clone")
# Added to any score, this leaves nothing of it in float32.
_ABSORBING = -1e9


def rearranges(function: Function) -> bool:
    """Whether it only moves or picks elements."""
    return name_of(function) in _REARRANGING


def may_be_view(function: Function, args: Args) -> bool:
    """Of a function that rearranges. What is picked by a tensor of indices is a copy."""
    return name_of(function) in _REARRANGING and not any(each.dim() for each in tensors_in(args[1:]))


def apply(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`function(*args, **kwargs)`, with Packed in the place of tensors, in the arguments and in the result."""
    name, first = name_of(function), args[0] if args else None
    if kwargs.get("inplace") or kwargs.get("out") is not None:
        raise ReadsPadding
    if name in ("cat", "concat", "stack"):
        return _concatenated(function, args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0))
    is_only = isinstance(first, Packed) and not any(isinstance(each, Packed) for each in (*args[1:], *kwargs.values()))
    if is_only and (rule := _rule_for(name, args, kwargs)):
        return rule(function, first, args[1:], kwargs)
    if name in _ELEMENTWISE or _is_pointwise(name) or (name in _LOSSES and kwargs.get("reduction") == "none"):
        return _elementwise(function, args, kwargs)
    if name in _PRODUCTS and not kwargs:
        return _product(function, args)
    raise ReadsPadding


def _rule_for(name: str, args: Args, kwargs: Kwargs) -> Function | None:
    if name in _UNARY:
        return _by_row
    if name in ("linear", "matmul", "mm", "layer_norm", "rms_norm") and args[0].has_features_last:
        other: Any = args[1] if len(args) > 1 else kwargs.get("weight")
        return _by_row if (len(other) == 1 if "norm" in name else other.dim() <= 2) else None
    if name in _ALONG_A_DIM:
        position = _ALONG_A_DIM[name]
        if _is_last_dim(args[0], args[position] if position < len(args) else kwargs.get("dim")):
            return _along_features
        if name in ("sum", "mean") and args[0].has_features_last:
            return _along_positions
    if name in ("cross_entropy", "nll_loss") and args[0].dim == 1 and not args[1].is_floating_point():
        return _cross_entropy
    return rearranged if name in _REARRANGING else None


@functools.cache
def _is_pointwise(name: str) -> bool:
    operator: Any = None if name.endswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in operator.overloads()] if hasattr(operator, "overloads") else []
    return any(torch.Tag.pointwise in each.tags for each in overloads)


def _is_last_dim(tensor: Any, dim: Any) -> bool:
    return isinstance(tensor, Packed) and tensor.has_features_last and type(dim) is int and dim in (-1, tensor.dim)


def _by_row(function: Function, tensor: Packed, args: Args, kwargs: Kwargs) -> Any:
    result = function(tensor.rows, *args, **kwargs)
    if isinstance(result, tuple):
        return type(result)([tensor.with_rows(each) for each in result])
    return tensor.with_rows(result) if isinstance(result, torch.Tensor) else result


def _along_features(function: Function, tensor: Packed, args: Args, kwargs: Kwargs) -> Any:
    position = _ALONG_A_DIM[name_of(function)] - 1

    def converted(value: Any) -> Any:  # the index of `gather`
        if isinstance(value, torch.Tensor) and value.shape[:-1] != tensor.known.shape:
            raise ReadsPadding
        return _operand(tensor, value)

    args = tuple(-1 if at == position else converted(value) for at, value in enumerate(args))
    return _by_row(function, tensor, args, {k: -1 if k == "dim" else converted(v) for k, v in kwargs.items()})


def _along_positions(function: Function, tensor: Packed, args: Args, kwargs: Kwargs) -> Any:
    """As in a mean over a stack of hidden states."""
    dim = args[0] if args else kwargs["dim"]
    known = tensor.known.all(dim % (tensor.known.dim() + 1))
    result = function(tensor.filled(), *args, **kwargs)
    numbers = torch.arange(known.numel(), device="cpu").view(known.shape).where(known, -1).view(result.shape[:-1])
    return pick(result.flatten(0, -2), numbers, numbers.dim())


def _concatenated(function: Function, tensors: Any, dim: int) -> Any:
    if function is not torch.stack and _is_last_dim(tensors[0], dim):
        if any(each.shape[:-1] != tensors[0].known.shape for each in tensors):
            raise ReadsPadding
        return tensors[0].with_rows(function([_operand(tensors[0], each) for each in tensors], -1))
    if not all(isinstance(each, Packed) and each.has_features_last for each in tensors):
        raise ReadsPadding
    return joined(function, tensors, dim)


def _product(function: Function, args: Args) -> Any:
    """As in pooling by weights that are zero at the padding. The same product of ones and zeros shows if they are."""
    (tensor,) = (each for each in args if isinstance(each, Packed))
    padding = 1 - tensor.with_rows(torch.ones_like(tensor.rows)).filled()
    signs = [padding if each is tensor else each.ne(0).to(each) if torch.is_tensor(each) else each for each in args]
    if not all(_zeros_are_fixed(each) for each in args if torch.is_tensor(each)) or function(*signs).any():
        raise ReadsPadding
    return function(*(tensor.filled() if each is tensor else each for each in args))


def _cross_entropy(function: Function, logits: Packed, args: Args, kwargs: Kwargs) -> Any:
    (target,), ignored = args, kwargs["ignore_index"]
    if target.shape != logits.known.shape:
        raise ReadsPadding
    loss = function(logits.rows, target[logits.positions], **kwargs)
    if logits.holds_on_padding((target == ignored).unsqueeze(1)):
        return logits.with_rows(loss).filled() if loss.dim() else loss
    return logits.with_rows(loss)  # a mean or a sum is refused


def _elementwise(function: Function, args: Args, kwargs: Kwargs) -> Any:
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Packed | torch.Tensor)]
    tensor, *others = (each for each in operands if isinstance(each, Packed))
    if not others and not kwargs and _hides_padding(function, tensor, args):
        return function(*(tensor.filled() if each is tensor else each for each in args))
    shape = torch.broadcast_shapes(*(each.shape for each in operands))
    fits = (
        shape[:-1] == tensor.known.shape if tensor.has_features_last else tensor.dim is None and shape == tensor.shape
    )
    if not fits:
        raise ReadsPadding
    rows = function(*(_operand(tensor, each) for each in args), **{k: _operand(tensor, v) for k, v in kwargs.items()})
    if not isinstance(rows, torch.Tensor) or rows.dim() != tensor.rows.dim():
        raise ReadsPadding
    return tensor.with_rows(rows)


def _hides_padding(function: Function, tensor: Packed, args: Args) -> bool:
    """Whether a mask makes the result the same for any finite values at the padding."""
    name, mask = name_of(function), next((each for each in args if isinstance(each, torch.Tensor)), None)
    if sum(each is tensor for each in args) != 1:
        return False
    if mask is None or mask.dim() < (2 if tensor.has_features_last else 1):  # a scale or a bias
        return False
    if name in ("mul", "rmul", "multiply", "and", "rand", "logical_and"):
        return _zeros_are_fixed(mask) and tensor.holds_on_padding(mask == 0)
    if name in ("add", "radd") and mask.is_floating_point():
        return tensor.holds_on_padding(mask <= _ABSORBING)
    if name == "masked_fill" and args[0] is tensor:
        return tensor.holds_on_padding(args[1])
    if name == "where" and len(args) == 3:
        condition = args[0] if function is torch.where else args[1]
        is_condition = isinstance(condition, torch.Tensor)
        return is_condition and tensor.holds_on_padding(condition if args[2] is tensor else ~condition)
    return False


def _zeros_are_fixed(weights: torch.Tensor) -> bool:
    """A factor that is zero only for now needs the padded positions for its own gradient. A softmax passes none on."""
    node: Any = weights.grad_fn
    while node is not None and node.name().startswith(_KEEPING_ZEROS):
        node = node.next_functions[0][0]
    return not weights.requires_grad or (node is not None and node.name().startswith("SoftmaxBackward"))


def _operand(tensor: Packed, value: Any) -> Any:
    """Its part for the tensor's rows."""
    if isinstance(value, Packed):
        if value.dim != tensor.dim or not (value.known is tensor.known or torch.equal(value.known, tensor.known)):
            raise ReadsPadding
        return value.rows
    if not isinstance(value, torch.Tensor) or value.dim() <= tensor.has_features_last:
        return value
    return tensor.rows_of(value.expand(*tensor.known.shape, *value.shape[-1:] * tensor.has_features_last))
