"""From Hydra configs and overrides to trials. A DictConfig goes no further than the command line."""
