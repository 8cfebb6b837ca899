"""Draw an augmentation's random numbers from torch's global generator, exactly as torchvision does.

Nothing is drawn ahead. Whenever the dataset's own code runs, the generator is where torchvision would have left it, so
that code may draw from it, seed it, or save and restore it to pair a mask with its image.
"""

import struct

import torch

_FLOAT32 = struct.Struct("f")
_WORD = 0xFFFFFFFF
_LOWEST = -(2**63)


def to_float32(number: float) -> float:
    """Round as torch does, which computes in float32."""
    return _FLOAT32.unpack(_FLOAT32.pack(number))[0]


class Draws:
    """It draws into two tensors of its own, which costs a fifth of making a new one for each number."""

    def __init__(self) -> None:
        self._integer = torch.empty(1, dtype=torch.int64, device="cpu")
        self._float = torch.empty(1, dtype=torch.float32, device="cpu")
        self._integers, self._floats = self._integer.numpy().data, self._float.numpy().data

    def randint(self, limit: int) -> int:
        self._integer.random_(limit)
        return self._integers[0]

    def randint_pair(self, first_limit: int, second_limit: int) -> tuple[int, int]:
        """As two calls of `randint`. Each takes one 32-bit word, and the first is the high half of an int64."""
        self._integer.random_(_LOWEST, None)
        words = self._integers[0]
        return (words >> 32 & _WORD) % first_limit, (words & _WORD) % second_limit

    def rand(self) -> float:
        self._float.uniform_()
        return self._floats[0]

    def uniform(self, low: float, high: float) -> float:
        self._float.uniform_(low, high)
        return self._floats[0]

    def randperm(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()
