"""`ImageFolderDataModule` and its loader. Only `module.py` loads Lightning."""
