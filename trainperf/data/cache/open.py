"""Choose how to cache a user's dataset: its samples if they can be replayed, and else the images that it decodes."""

from typing import Any

from torch.utils.data import DataLoader

from trainperf.data.cache.base import DatasetCache
from trainperf.data.cache.images import open_image_cache
from trainperf.data.cache.samples import open_sample_cache
from trainperf.data.cache.split import NotCacheable
from trainperf.errors import Unsupported


def open_dataset_cache(
    loader: DataLoader[Any], mode: str, purpose: Any, keep_uint8: bool
) -> tuple[DatasetCache, str | None]:
    """The cache, filled if it was not up to date, and a note for the user if it holds only the images.

    `purpose` is plain data that tells this loader from others on the same dataset. `keep_uint8` leaves the conversion
    to floats out of the cache.
    """
    name = type(loader.dataset).__name__
    if not hasattr(loader.dataset, "__len__") or not len(loader.dataset):
        raise Unsupported(f"cache={mode} needs a dataset with a length, and {name} has none.")
    try:
        return open_sample_cache(loader, mode, purpose, keep_uint8), None
    except NotCacheable as reason:
        cache = open_image_cache(loader, mode, purpose)
        if cache is None:
            raise Unsupported(
                f"cache={mode} cannot keep the samples of {name}, which {reason}. "
                "Move all randomness into one transform that is called last, or use cache=none."
            ) from None
        return cache, f"Only the decoded files are cached, since {name} {reason}."
