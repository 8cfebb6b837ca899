"""Warnings for the keys that one command does not read. They are not refused, as a file may serve several commands."""

import re
from collections.abc import Iterator

from trainperf.config import schema
from trainperf.config.compose import Composer, HydraJob
from trainperf.records.trial import Options

_READ_BY = {
    "budget": ("bench", "diagnose", "tune"),
    "objective": ("tune",),
    "tolerance": ("tune",),
    "resume": ("run", "tune"),
    "save": ("run", "tune"),
    "check": ("run", "tune"),
}
# The keys of Hydra's that take effect even where Hydra launches no job.
_HYDRA_KEYS_IN_USE = re.compile(r"hydra[./](mode|searchpath|sweeper|job\.(name|env_set|env_copy|config))\b")


def keys_without_effect(command: str, composer: Composer, jobs: list[HydraJob]) -> Iterator[str]:
    first, defaults, user_keys = jobs[0].trial, Options(), composer.user_keys
    for key, commands in _READ_BY.items():
        if command not in commands and getattr(first.options, key) != getattr(defaults, key):
            yield f"{key} has no effect on {command}. It is for {', '.join(commands)}."
    if composer.optimized_metrics and not composer.has_sweeper:
        yield f"{schema.OPTIMIZED_METRIC} has no effect without a sweeper plugin, such as hydra/sweeper=optuna."
    if schema.is_built_in(vars(first.recipe)) and all(job.trial.recipe.args.get("model") for job in jobs):
        for key in sorted(user_keys & {"recipe.width", "recipe.depth", "recipe.heads"}):
            yield f"{key} has no effect on the network that recipe.model names."
    hydra_launches = command == "run" and (composer.has_sweeper or composer.has_launcher)
    for key in sorted(key for key in user_keys if re.match(r"hydra[./]", key) and not _HYDRA_KEYS_IN_USE.match(key)):
        is_read = composer.reads_hydra and key.startswith(("hydra.run.", "hydra.sweep."))
        if not is_read and (not hydra_launches or key.startswith(("hydra.run.", "hydra.job.chdir"))):
            yield f"{key} has no effect here: trainperf starts the trials itself, with their files in trainperf-runs/."
