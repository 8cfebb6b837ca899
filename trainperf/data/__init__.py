"""Faster input: for the user's own DataLoader (`loader/`, `transforms/`, `cache/`), and for image folders."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainperf.data.image_folder.module import ImageFolderDataModule

__all__ = ["ImageFolderDataModule"]


def __getattr__(name: str) -> Any:
    if name == "ImageFolderDataModule":  # imported on first use, because it loads Lightning
        from trainperf.data.image_folder.module import ImageFolderDataModule

        return ImageFolderDataModule
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
