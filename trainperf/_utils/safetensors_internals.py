"""The private names of safetensors that trainperf uses."""

import contextlib
import importlib
from typing import Any

from trainperf._utils.patch import Undo, wrap


def allow_any_layout() -> Undo:
    """safetensors refuses a tensor that is not contiguous. A script has often bound `save_file` to a name already."""
    undo = contextlib.ExitStack()

    def contiguous(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(AttributeError, RuntimeError):  # it explains a sparse tensor itself
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        return original(tensors, *args, **kwargs)

    with contextlib.suppress(ImportError):
        module = importlib.import_module("safetensors.torch")
        for name in vars(module).keys() & {"_flatten", "_flatten_as_ptr"}:
            wrap(undo, module, name)(contiguous)
    return undo.close
