"""Draw an augmentation's random numbers from torch's global generator, exactly as torchvision does.

Under one seed, a fused pipeline then crops and flips as the original does, and leaves the generator in the same state.
"""

import struct

import torch

_WORDS_AHEAD = 1024
_FLOAT_STEPS = 1 << 24  # a float32 between 0 and 1 is made of a word's low 24 bits
_FLOAT32 = struct.Struct("f")


def to_float32(number: float) -> float:
    """Round as torch does, which computes in float32."""
    return _FLOAT32.unpack(_FLOAT32.pack(number))[0]


class Draws:
    """One call to torch for each number."""

    def randint(self, limit: int) -> int:
        return int(torch.randint(limit, (1,)))

    def rand(self) -> float:
        return float(torch.rand(1))

    def uniform(self, low: float, high: float) -> float:
        return float(torch.empty(1).uniform_(low, high))

    def randperm(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()

    def sync(self) -> bool:
        """Leave the generator in the state that torchvision would have. False if other code drew from it meanwhile."""
        return True


class BulkDraws(Draws):
    """The same numbers at a twentieth of the cost. It reads 32-bit words ahead, and makes each number from one."""

    def __init__(self) -> None:
        self._words: list[int] = []  # reversed, so that `pop` gives the next
        self._states: tuple[torch.Tensor, torch.Tensor] | None = None  # before and after the latest read-ahead
        self._is_only_user = True

    def _read_ahead(self) -> list[int]:
        before = torch.get_rng_state()
        self._is_only_user &= self._states is None or torch.equal(before, self._states[1])
        pairs = torch.empty(_WORDS_AHEAD // 2, dtype=torch.int64).random_(-(2**63), None).numpy()
        self._words = pairs.astype(">i8").view(">u4")[::-1].tolist()  # the first word of a pair is its high half
        self._states = before, torch.get_rng_state()
        return self._words

    def randint(self, limit: int) -> int:
        return (self._words or self._read_ahead()).pop() % limit

    def rand(self) -> float:
        return (self._words or self._read_ahead()).pop() % _FLOAT_STEPS / _FLOAT_STEPS

    def uniform(self, low: float, high: float) -> float:
        start = to_float32(low)
        return to_float32(self.rand() * to_float32(to_float32(high) - start) + start)

    def randperm(self, count: int) -> list[int]:
        order = list(range(count))
        for position in range(count - 1):
            other = position + self.randint(count - position)
            order[position], order[other] = order[other], order[position]
        return order

    def sync(self) -> bool:
        if self._states is None:
            return True
        (before, after), self._states = self._states, None
        used, self._words = _WORDS_AHEAD - len(self._words), []
        if not self._is_only_user or not torch.equal(torch.get_rng_state(), after):
            return False
        torch.set_rng_state(before)
        torch.rand(used, dtype=torch.float32)
        return True
