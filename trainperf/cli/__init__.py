"""The `trainperf` command. Hydra and its DictConfig go no further than this package."""
