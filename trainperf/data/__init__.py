"""The file index, the two loaders and the caches."""

from trainperf.data.images.module import ImageFolderDataModule

__all__ = ["ImageFolderDataModule"]
