"""A tensor that knows its shape at once, and computes its values only if something reads them."""

import copy
from typing import Any

import torch

from trainperf._utils.torch_internals import as_the_caller, return_and_correct_aliasing, shares_memory
from trainperf._utils.tree import tree_map


class LazyTensor(torch.Tensor):
    """A subclass gives `value`. Operators then get that in its place, below autograd."""

    def value(self, is_shared: bool = False) -> torch.Tensor:
        """Always the same plain tensor. `is_shared` says that the caller may write to its memory, now or later."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_shared = shares_memory(func)
        with as_the_caller():  # computing a value may need autocast
            plain_args, plain_kwargs = tree_map((args, kwargs or {}), LazyTensor, lambda lazy: lazy.value(is_shared))
        output = func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`
            return return_and_correct_aliasing(func, args, kwargs or {}, args[0])
        return output

    # What reads a tensor's memory without an operator.

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._leaf(is_shared=True).numpy(force=force)

    def data_ptr(self) -> int:
        return self.value(is_shared=True).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.value(is_shared=True).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._leaf(is_shared=True).__dlpack__(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._leaf())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._leaf(), memo)

    def _leaf(self, is_shared: bool = False) -> torch.Tensor:
        with torch.inference_mode(False):
            return self.value(is_shared).detach().requires_grad_(self.requires_grad)
