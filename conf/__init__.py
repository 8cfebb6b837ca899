"""Hydra config groups. Hydra imports this package when `pkg://trainperf.conf` is on its search path."""

from hydra.core.config_store import ConfigStore

from trainperf.records.trial import Options
from trainperf.settings import DEFAULTS

# What a sweeper plugin optimizes. It belongs to the sweep, and so is no part of a Trial.
OPTIMIZED_METRIC = "optimized_metric"
# Settings start as None, so that a composed config shows which of them an override, a file or a preset gave.
KEYS = dict.fromkeys((*DEFAULTS, OPTIMIZED_METRIC)) | vars(Options())
RECIPE_DEFAULTS: dict[str, object] = {"metric": None, "goal": None, "blocks": None, "trainer": {}}

ConfigStore.instance().store("trainperf_keys", KEYS | {"recipe": RECIPE_DEFAULTS}, provider="trainperf")
