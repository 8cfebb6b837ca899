"""The file index, the two loaders and the caches."""

from trainperf.data.image_folder.module import ImageFolderDataModule

__all__ = ["ImageFolderDataModule"]
