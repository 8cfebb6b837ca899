"""Make two runs of a random computation comparable: without its randomness, or with the same numbers."""

import contextlib
import functools
from typing import Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.patch import wrap
from trainperf._utils.tree import tree_map

_GOLDEN_RATIO = 0.6180339887
_HALVES = (torch.bfloat16, torch.float16)
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


class DisableRandomness(torch_internals.TorchDispatchMode):
    """Dropout keeps everything, and every other random operator gives all samples the same values."""

    supports_higher_order_operators = True

    def __init__(self, chance: float | None = None) -> None:
        """`chance` is what a draw of a single uniform number gives, as a share of its range."""
        super().__init__()
        self.chance, self.drew_one_number = chance, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_dropout_backward.default:  # CUDA's dropout: autograd remembers the rate
            return func(*args[:2], 1.0)
        if not _is_random(func):
            return func(*args, **kwargs or {})
        output = _without_randomness(func, args, kwargs or {})
        if func.overloadpacket.__name__ in ("rand", "uniform_", "randint") and output.numel() == 1:
            self.drew_one_number = True
            if self.chance is not None:
                given = dict(zip(torch_internals.argument_names(func), args, strict=False))
                low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 1))
                output.fill_(low + self.chance * (high - low))
        return output


class SameRandomness(torch_internals.TorchDispatchMode):
    """From the same generator state, random operators give the same numbers in any precision and layout.

    Attention and recurrent kernels draw in an order of their own, so their dropout is switched off.
    """

    supports_higher_order_operators = True

    def __enter__(self) -> Any:
        # Above the kernels too, since one precision may get a fused kernel and another the plain formula.
        self._undo = contextlib.ExitStack()
        wrap(self._undo, torch.nn.functional, "scaled_dot_product_attention")(_attention_without_dropout)
        return super().__enter__()

    def __exit__(self, *error: Any) -> Any:
        self._undo.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_random(func):
            return func(*args, **kwargs or {})
        return (_without_randomness if _has_dropout(func) else _drawn_in_float32)(func, args, kwargs or {})


@functools.cache
def _is_random(func: Any) -> bool:
    if "cudnn_init_dropout_state" in str(func):  # it refuses a rate of 0, and an RNN without dropout ignores its result
        return False
    # The backward kernels of attention and cuDNN's RNN draw the mask again, but lack the tag.
    return hasattr(func, "tags") and (torch.Tag.nondeterministic_seeded in func.tags or _has_dropout(func))


def _has_dropout(func: Any) -> bool:
    return not set(_DROPOUT_ARGUMENTS).isdisjoint(torch_internals.argument_names(func))


def _attention_without_dropout(original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 4:
        return original(*args[:4], 0.0, *args[5:], **kwargs)
    return original(*args, **kwargs | {"dropout_p": 0.0})


def _drawn_in_float32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def widened(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return (value.float() if value.dtype in _HALVES else value).contiguous()
        return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

    wide = list(map(widened, args))
    output = func(*wide, **{key: widened(value) for key, value in kwargs.items()})
    for position, tensor in enumerate(args):
        is_written = any(tensor is written for written in torch_internals.written_tensors(func, args, kwargs))
        if is_written and wide[position] is not tensor:
            tensor.copy_(wide[position])
        if is_written and output is wide[position]:
            return tensor
    dtype = kwargs.get("dtype") or next((value.dtype for value in args if isinstance(value, torch.Tensor)), None)
    return tree_map(output, torch.Tensor, lambda t: t.to(dtype) if dtype in _HALVES and t.is_floating_point() else t)


def _without_randomness(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, names = func.overloadpacket.__name__, torch_internals.argument_names(func)
    given = dict(zip(names, args, strict=False)) | kwargs
    switches = {key: 0.0 for key in _DROPOUT_ARGUMENTS if key in names}
    if name == "native_dropout" or name.startswith("rrelu"):
        switches = {"p": 0.0} if name == "native_dropout" else {"training": False}
    if switches:
        positional = [switches.pop(key, value) for key, value in zip(names, args, strict=False)]
        return func(*positional, **kwargs | switches)
    output = func(*args, **kwargs)
    if not isinstance(output, torch.Tensor) or not output.numel():
        return output
    if name == "randperm":
        return output.copy_(torch.arange(len(output)))
    if name == "multinomial":
        return output.copy_(args[0].topk(output.shape[-1]).indices)
    if name.startswith(("randint", "random")):
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
        return output.fill_(low if high is None else (low + high) // 2)
    if name.startswith(("rand", "uniform", "normal")):
        return output.copy_(_spread(output, given))
    return output.fill_(1)  # Bernoulli masks, and the rarer distributions


def _spread(like: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
    """Values that vary along the last dimension only, so that a mask made from them is neither empty nor full."""
    positions = torch.arange(1, like.shape[-1] + 1 if like.dim() > 1 else 2, device=like.device)
    unit = (positions * _GOLDEN_RATIO).frac() if like.dim() else torch.tensor(_GOLDEN_RATIO, device=like.device)
    low = given.get("from", given.get("mean", 0))
    return low + unit * (given["to"] - low if "to" in given else given.get("std", 1))
