"""Give an unseeded script a random seed that we know, so that ranks which run it again draw the same numbers."""

import os
import random
from contextlib import ExitStack
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.bootstrap.imports import when_imported

_VARIABLE = "TRAINPERF_SHARED_SEED"
_seed: int | None = None


def seed_script(until_training: ExitStack) -> None:
    """Call it before the script's first line. A seed that the script sets takes over as usual."""
    global _seed
    _seed = seed = int(os.environ.pop(_VARIABLE, 0)) or int.from_bytes(os.urandom(4))

    def seed_numpy(module: Any) -> None:
        module.seed(seed)
        share_entropy(until_training, module, seed)

    random.seed(seed)
    when_imported("numpy.random", seed_numpy)
    when_imported("torch", lambda torch: torch.default_generator.manual_seed(seed))


def pass_seed_on() -> None:
    """To the processes that this one starts from now on."""
    if _seed is not None:
        os.environ[_VARIABLE] = str(_seed)


def share_entropy(undo: ExitStack, numpy_random: Any, seed: int) -> None:
    """For `np.random.default_rng()`, and every other NumPy generator that is made without a seed."""
    stream, pid = random.Random(seed), os.getpid()

    @wrap(undo, numpy_random.bit_generator, "randbits")
    def randbits(original: Any, count: int) -> int:
        # A loader's workers are forked with this in place, and each needs numbers of its own.
        return stream.getrandbits(count) if os.getpid() == pid else original(count)
