"""Make a trial's seed count in a script that seeds itself, or does not seed at all. It imports no library early."""

import numbers
import random
from collections.abc import Callable
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.bootstrap.imports import when_imported

_SEEDS = 2**32
# Far from the seeds that people choose, so that a rank's stream is not that of another trial.
_RANK_STRIDE = 1_000_003
# The unpatched seeding function of each library that the script has not seeded.
_unseeded: dict[str, Callable[[int], Any]] = {}


def shift_seeds(shift: int) -> None:
    """Seed each library with `shift`, and add `shift` to every seed that the script gives it later."""

    def patch(library: str, owner: Any, name: str, keyword: str) -> None:
        @wrap(None, owner, name)
        def seed(original: Any, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.pop(keyword, None)
            if given is not None:
                _unseeded.pop(library, None)
            if shift and isinstance(given, numbers.Integral):
                given = (int(given) + shift) % _SEEDS
            return original(given, *args[1:], **kwargs)

    def take_over(library: str, owner: Any, name: str, keyword: str) -> None:
        _unseeded[library] = getattr(owner, name)
        _unseeded[library](shift)
        patch(library, owner, name, keyword)

    def take_over_torch(torch: Any) -> None:
        take_over("torch", torch, "manual_seed", "seed")
        patch("torch", torch.random, "manual_seed", "seed")
        for name in ("manual_seed", "manual_seed_all"):
            patch("cuda", torch.cuda, name, "seed")

        # Lightning gives its samplers the number that `seed_everything` got, or else 0.
        @wrap(None, torch.utils.data.DistributedSampler, "__init__")
        def construct(original: Any, sampler: Any, *args: Any, **kwargs: Any) -> None:
            original(sampler, *args, **kwargs)
            if shift and isinstance(sampler.seed, int):
                sampler.seed += shift

    def take_over_images(images: Any) -> None:
        @wrap(None, images.ImageDataModule, "__init__")
        def construct(original: Any, data: Any, *args: Any, **kwargs: Any) -> None:
            original(data, *args, **kwargs)
            data.seed += shift

    when_imported("trainperf.data.image_folder.module", take_over_images)
    take_over("python", random, "seed", "a")
    when_imported("numpy.random", lambda module: take_over("numpy", module, "seed", "seed"))
    when_imported("torch", take_over_torch)


def seed_unseeded_rank(seed: int, rank: int) -> None:
    """In the real run, each rank of a script that does not seed draws numbers of its own."""
    for set_seed in _unseeded.values() if rank else ():
        set_seed((seed + _RANK_STRIDE * rank) % _SEEDS)
