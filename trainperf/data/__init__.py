"""The file index, the two loaders and the caches."""

from trainperf.data.module import ImageFolderDataModule

__all__ = ["ImageFolderDataModule"]
