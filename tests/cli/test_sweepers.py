"""Sweeps through the real Optuna sweeper."""

from pathlib import Path

import pytest
import yaml
from helpers import command, custom, stored_runs

OPTUNA = "run", "-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "check=false", "max_steps=6"


def optunas_result():
    (file,) = Path("multirun").rglob("optimization_results.yaml")
    return yaml.safe_load(file.read_text())


@pytest.mark.slow
def test_optunas_trials_appear_in_mlflow():
    """One value of batch_size cannot work, and the search goes on past it."""
    Path("search.yaml").write_text(
        "optimized_metric: val/loss\nexperiment: search-${now:%f}\n"
        "hydra:\n  sweeper:\n    n_trials: 5\n    params:\n      +recipe.args.lr: tag(log, interval(1e-3, 1))\n"
    )
    status, text, content = command(*OPTUNA, "-cn", "search", *custom("mlp"), "micro_batch_size=4", "batch_size=8,7")
    assert status == 0 and "Error" not in text, text
    trials = content["trials"]
    assert len(trials) == 5 and {trial["status"] for trial in trials} == {"ok", "unsupported"}
    client, _ = stored_runs(experiment="Default")
    (experiment,) = client.search_experiments(filter_string="name LIKE 'search-%'")
    _, runs = stored_runs(experiment=experiment.name)
    assert [run.info.run_id for run in runs] == [trial["run_id"] for trial in trials]
    best = min((run for run in runs if run.info.status == "FINISHED"), key=lambda run: run.data.metrics["val/loss"])
    assert optunas_result()["best_value"] == best.data.metrics["val/loss"]
    assert optunas_result()["best_params"]["+recipe.args.lr"] == float(best.data.params["recipe.args.lr"])
    assert f"Lowest val/loss: {best.data.metrics['val/loss']:.6g}" in text and best.info.run_name in text


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_the_users_direction_counts(launcher):
    words = "recipe.metric=val/loss", "hydra.sweeper.direction=maximize", "hydra.sweeper.n_trials=2"
    space = "+recipe.args.lr=interval(0.01,0.5)"
    status, text, content = command(*OPTUNA, *custom("mlp"), *words, space, f"hydra/launcher={launcher}")
    assert status == 0, text
    assert optunas_result()["best_value"] == max(trial["metrics"]["val/loss"] for trial in content["trials"])
    assert len(stored_runs()[1]) == 2


@pytest.mark.exhaustive
def test_two_metrics():
    words = "optimized_metric=[speed/samples_per_s,val/loss]", "hydra.sweeper.n_trials=2", "workers=0,1"
    status, text, _ = command(*OPTUNA, *custom("mlp"), *words)
    assert status == 0 and len(optunas_result()["solutions"][0]["values"]) == 2, text


@pytest.mark.exhaustive
def test_a_metric_that_the_trials_lack_ends_the_search_after_one():
    words = "optimized_metric=val/los", "hydra.sweeper.direction=minimize", "seed=range(9)"
    status, text, content = command(*OPTUNA, *custom("mlp"), *words)
    assert status == 2 and "Did you mean val/loss?" in text and len(content["trials"]) == 1
