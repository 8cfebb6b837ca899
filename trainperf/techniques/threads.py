"""The number of compute threads."""

import torch

from trainperf._utils.patch import Undo


def threads(count: int) -> Undo:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    return lambda: torch.set_num_threads(before)
