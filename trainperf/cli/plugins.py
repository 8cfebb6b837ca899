"""A sweep that goes through Hydra's plugins: a sweeper such as Optuna chooses the trials, or a launcher places them."""

import contextlib
import functools
import io
import math
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainperf._utils.files import read_json, write_json
from trainperf.config import resolve, schema, unused_keys
from trainperf.config.compose import Composer, HydraJob
from trainperf.config.overrides import varied
from trainperf.errors import ConfigError, TrainperfError, did_you_mean
from trainperf.records import metrics
from trainperf.records.trial import Result, Trial
from trainperf.report.sweep import one_line
from trainperf.report.terminal import Display
from trainperf.supervisor.session import Session
from trainperf.tracking.secrets import hide

_HIGHER_IS_BETTER = (metrics.SAMPLES_PER_S, metrics.TOKENS_PER_S, metrics.MFU, metrics.VAL_ACCURACY)
_LOWER_IS_BETTER = {metrics.STEP_MS, metrics.DATA_WAIT, metrics.WARMUP_S, metrics.TRAIN_SECONDS}
_LOWER_IS_BETTER |= {metrics.TRAIN_LOSS, metrics.VAL_LOSS, metrics.VAL_PERPLEXITY}
_DIRECTIONS = {"max": "maximize", "min": "minimize"}


class TrialFailed(Exception):
    """Tells the sweeper that a trial has no value."""


@dataclass
class Objective:
    metrics: list[str]
    directions: list[str]  # maximize or minimize; empty for a sweeper that has no `direction` key

    @classmethod
    def of(cls, composer: Composer, trial: Trial) -> "Objective":
        names = composer.optimized_metrics or ([trial.recipe.metric] if trial.recipe.metric else [])
        if not names:
            raise ConfigError(
                f"Name the metric for the sweeper to optimize, as in {schema.OPTIMIZED_METRIC}={metrics.VAL_ACCURACY} "
                f"or {schema.OPTIMIZED_METRIC}={metrics.SAMPLES_PER_S}."
            )
        _check_storage(composer.hydra_config.sweeper)
        if "direction" not in composer.hydra_config.sweeper:
            return cls(names, [])
        # Optuna's own default is to minimize, which would search for the worst accuracy.
        if "hydra.sweeper.direction" not in composer.user_keys:
            return cls(names, [_direction(name, trial) for name in names])
        given = composer.hydra_config.sweeper.direction
        directions = [getattr(each, "name", each) for each in (given if OmegaConf.is_list(given) else [given])]
        if len(directions) != len(names) or any(each not in _DIRECTIONS.values() for each in directions):
            raise ConfigError(
                f"hydra.sweeper.direction takes maximize or minimize, once for each of {', '.join(names)}."
            )
        return cls(names, directions)

    def value(self, result: Result) -> float | list[float]:
        """The value to report to the sweeper."""
        if result.status != "ok":
            raise TrialFailed(f"{result.label}: {result.status}")
        for name in (name for name in self.metrics if name not in result.metrics):
            advice = did_you_mean(name, result.metrics) or f" It has {', '.join(sorted(result.metrics))}."
            raise ConfigError(f"The trial has no metric {name} to optimize.{advice}")
        figures = [result.metrics[name] for name in self.metrics]
        if any(map(math.isnan, figures)):
            raise TrialFailed(f"{result.label}: the metric is not a number")
        return figures if len(figures) > 1 else figures[0]

    def best(self, results: list[Result]) -> str | None:
        """A sentence about the best trial, if there is one metric with a direction."""
        name = self.metrics[0]
        scored = [r for r in results if r.status == "ok" and not math.isnan(r.metrics.get(name, math.nan))]
        if len(self.directions) != 1 or not scored:
            return None
        pick, word = (max, "Highest") if self.directions == ["maximize"] else (min, "Lowest")
        best = pick(scored, key=lambda result: result.metrics[name])
        return f"{word} {name}: {best.metrics[name]:.6g}, in #{results.index(best) + 1}: {best.label}"


def _check_storage(sweeper: DictConfig) -> None:
    """Optuna 2, which its sweeper requires, fails with a bare AssertionError under SQLAlchemy 2."""
    if "optuna" not in sweeper._target_ or not sweeper.get("storage"):
        return
    if version("optuna").startswith("2.") and not version("sqlalchemy").startswith("1."):
        raise ConfigError(
            "hydra.sweeper.storage cannot work: Optuna 2 stores studies only with SQLAlchemy 1. "
            "Leave it out; every trial is in MLflow."
        )


def _direction(name: str, trial: Trial) -> str:
    if name == trial.recipe.metric and trial.recipe.goal:
        return _DIRECTIONS[trial.recipe.goal]
    if name in _HIGHER_IS_BETTER:
        return "maximize"
    if name in _LOWER_IS_BETTER or name.startswith(metrics.MEMORY):
        return "minimize"
    raise ConfigError(f"Say whether a higher {name} is better: hydra.sweeper.direction=maximize or minimize.")


class _AbortSweep(BaseException):
    """Carries an error past Hydra, which would take an Exception for the failure of one trial."""


@dataclass
class _PluginTask:
    """Hydra's task function. It supervises one trial, wherever the launcher puts it."""

    cwd: str
    # Hydra hands a job's return value only to the sweeper, so each job leaves its Result in a file here.
    folder: Path
    command: list[str] | None
    fixed_keys: set[str]
    resolver_cache: dict[str, Any]
    objective: Objective | None
    run: Callable[[HydraJob], Result]

    def __call__(self, config: DictConfig) -> Any:
        os.chdir(self.cwd)
        hydra = HydraConfig.get()
        texts: Any = OmegaConf.to_container(hydra.overrides.task)
        origins = resolve.Origins(resolve.to_plain(hydra.runtime.choices))
        unused_keys.check_keys(resolve.unresolved_job(config), origins, self.command)
        trial = schema.to_trial(resolve.resolved_job(config, origins, self.resolver_cache), origins, self.command)
        job = HydraJob(trial, varied(texts, self.fixed_keys))
        result = self.run(job)
        write_json(self.folder / f"{hydra.job.num}.json", {"varied": hide(job.varied), "result": result.to_json()})
        return self.objective.value(result) if self.objective else None


def _run_in_launched_job(job: HydraJob) -> Result:
    with Session.like(job.trial, first_node=job.is_first_node) as session:
        return session.run(job.trial, job.label)


def sweep_with_plugins(
    composer: Composer, session: Session, display: Display, objective: Objective | None, swept: list[dict[str, str]]
) -> None:
    """However it ends, `session.results` has the results, and `swept` has each one's swept overrides."""
    stderr = sys.stderr

    def run_here(job: HydraJob) -> Result:
        swept.append(hide(job.varied))
        display.trial_done(one_line(result := session.run(job.trial, job.label)))
        return result

    def abort_on_error(task: _PluginTask, config: DictConfig) -> Any:
        try:
            with contextlib.redirect_stderr(stderr):
                return task(config)
        except (TrainperfError, OSError) as error:
            raise _AbortSweep from error

    session.root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sweep-", dir=session.root) as folder:
        run = _run_in_launched_job if composer.has_launcher else run_here
        task = _PluginTask(
            os.getcwd(), Path(folder), composer.command, composer.fixed_keys, composer.resolver_cache, objective, run
        )
        try:
            # Hydra prints a failed job's overrides to stderr, with any credentials in them.
            with contextlib.redirect_stderr(io.StringIO()):
                function = task if composer.has_launcher else functools.partial(abort_on_error, task)
                composer.hydra.multirun(function, _overrides(composer, objective))
        except _AbortSweep as end:
            raise end.__cause__ or end from None
        except TrainperfError:
            raise
        except Exception as error:
            if session.results and all(result.status != "ok" for result in session.results):
                raise TrainperfError("No trial succeeded, so the sweeper has no best one.") from None
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            raise TrainperfError(f"Hydra's sweeper or launcher ended the sweep: {cause}") from None
        finally:
            for file in sorted(Path(folder).glob("*.json"), key=lambda f: int(f.stem)) if composer.has_launcher else ():
                swept.append(read_json(file)["varied"])
                session.results.append(Result.from_json(read_json(file)["result"]))


def _overrides(composer: Composer, objective: Objective | None) -> list[str]:
    """The user's overrides, plus our defaults for the Hydra keys that the user did not set."""
    # Hydra's log and its copy of each job's config would hold credentials.
    defaults = {"hydra/hydra_logging": "none", "hydra/job_logging": "none", "hydra.output_subdir": "null"}
    if objective and objective.directions:
        several = len(objective.directions) > 1
        defaults["hydra.sweeper.direction"] = (
            f"[{','.join(objective.directions)}]" if several else objective.directions[0]
        )
    if "max_failure_rate" in composer.hydra_config.sweeper:  # a failed trial is a row, as in any other sweep
        defaults["hydra.sweeper.max_failure_rate"] = "1.0"
    ours = [f"{key}={value}" for key, value in defaults.items() if key not in composer.user_keys]
    return [override.input_line or "" for override in composer.overrides] + ours
