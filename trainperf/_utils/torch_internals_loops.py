"""Private names of torch that the watcher of plain loops uses."""

from typing import Any

import torch

_eval_frame: Any = torch._C._dynamo.eval_frame
BaseLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter


def is_under_compile() -> bool:
    """Whether a compiled function is calling this code, between two of its graphs."""
    if hasattr(_eval_frame, "get_eval_frame_callback"):
        return _eval_frame.get_eval_frame_callback() is not None
    _eval_frame.set_eval_frame(callback := _eval_frame.set_eval_frame(None))
    return callback is not None
