"""The random numbers of an augmentation, taken from torch's global generator exactly as torchvision takes them.

Under one seed, a fused pipeline then crops and flips as the original does, and leaves the generator in the same state.
"""

import struct

import torch

_WORDS_AHEAD = 1024
_FLOAT_STEPS = 1 << 24  # a float32 between 0 and 1 is made of a word's low 24 bits
_FLOAT32 = struct.Struct("f")


def single(number: float) -> float:
    """Rounded to the float32 in which torch computes."""
    return _FLOAT32.unpack(_FLOAT32.pack(number))[0]


class Draws:
    """One call of torch for each number."""

    def below(self, limit: int) -> int:
        return int(torch.randint(limit, (1,)))

    def chance(self) -> float:
        return float(torch.rand(1))

    def between(self, low: float, high: float) -> float:
        return float(torch.empty(1).uniform_(low, high))

    def order(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()

    def settle(self) -> bool:
        """Leave the generator as torchvision would have. False if that is impossible, since other code drew too."""
        return True


class BulkDraws(Draws):
    """The same numbers at a twentieth of the cost, from 32-bit words that are read ahead. Each number takes one."""

    def __init__(self) -> None:
        self._words: list[int] = []  # the next one last
        self._states: tuple[torch.Tensor, torch.Tensor] | None = None  # before and after the latest reading
        self._was_alone = True

    def _read_ahead(self) -> list[int]:
        before = torch.get_rng_state()
        self._was_alone &= self._states is None or torch.equal(before, self._states[1])
        pairs = torch.empty(_WORDS_AHEAD // 2, dtype=torch.int64).random_(-(2**63), None).numpy()
        self._words = pairs.astype(">i8").view(">u4")[::-1].tolist()  # the first word of a pair is its high half
        self._states = before, torch.get_rng_state()
        return self._words

    def below(self, limit: int) -> int:
        return (self._words or self._read_ahead()).pop() % limit

    def chance(self) -> float:
        return (self._words or self._read_ahead()).pop() % _FLOAT_STEPS / _FLOAT_STEPS

    def between(self, low: float, high: float) -> float:
        start = single(low)
        return single(self.chance() * single(single(high) - start) + start)

    def order(self, count: int) -> list[int]:
        order = list(range(count))
        for position in range(count - 1):
            other = position + self.below(count - position)
            order[position], order[other] = order[other], order[position]
        return order

    def settle(self) -> bool:
        if self._states is None:
            return True
        (before, after), self._states = self._states, None
        used, self._words = _WORDS_AHEAD - len(self._words), []
        if not self._was_alone or not torch.equal(torch.get_rng_state(), after):
            return False
        torch.set_rng_state(before)
        torch.rand(used, dtype=torch.float32)
        return True
