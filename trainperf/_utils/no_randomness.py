"""Take the randomness out of a computation, so that a sample gives the same result in a batch of any size."""

from typing import Any

import torch

from trainperf._utils import torch_internals

_GOLDEN_RATIO = 0.6180339887
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


class DisableRandomness(torch_internals.TorchDispatchMode):
    """Dropout keeps everything, and every other random operator gives all samples the same values."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            return _without_randomness(func, args, kwargs or {})
        return func(*args, **kwargs or {})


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
