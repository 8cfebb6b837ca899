"""Take the randomness out of a computation, so that a sample gives the same result in a batch of any size."""

from typing import Any

import torch

from trainperf._utils import torch_internals

_GOLDEN_RATIO = 0.6180339887
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


class DisableRandomness(torch_internals.TorchDispatchMode):
    """Dropout keeps everything, and each other random operator gives all samples the same values.

    `counted_data` says whether anything was counted or selected by value, as a mask's entries are.
    `written` holds the addresses of the tensors that were changed in place.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.counted_data = False
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tags = kwargs or {}, getattr(func, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            return _without_randomness(func, args, kwargs)
        output = func(*args, **kwargs)
        if tags and func.overloadpacket.__name__.endswith("_"):
            targets = args[0] if isinstance(args[0], list) else args[:1]
            self.written.update(tensor.data_ptr() for tensor in targets if is_plain(tensor))
        self.counted_data = self.counted_data or (bool(tags) and _counts(func, tags, args))
        return output


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor that has an address of its own."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _counts(func: Any, tags: Any, args: Any) -> bool:
    name = func.overloadpacket.__name__
    if name.startswith("nll_loss"):  # its mean leaves ignored labels out
        return args[torch_internals.argument_names(func).index("reduction")] == torch_internals.MEAN_REDUCTION
    if torch.Tag.data_dependent_output in tags:  # `item`
        return not args[0].requires_grad
    if name.rstrip("_") in ("div", "mul"):
        scalars = [arg for arg in args[:2] if isinstance(arg, torch.Tensor) and arg.numel() == 1]
        return any(not scalar.requires_grad for scalar in scalars)
    return torch.Tag.dynamic_output_shape in tags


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
