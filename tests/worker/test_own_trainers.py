"""What a project's own Trainer means for a trial. Build functions show it without a script's slow start."""

import dataclasses
import runpy
from pathlib import Path

import pytest
from helpers import trial, until, weights
from lightning.pytorch.loggers import WandbLogger

from trainperf.records.step_log import count_steps
from trainperf.supervisor.pickling import recipe_for

FILE = Path(__file__).with_name("own_trainers.py")


def own(function, task="quality", recipe=None, args=None, **options):
    return trial(f"{FILE}:{function}", args=args, recipe=recipe, task=task, **options)


@pytest.mark.parametrize(
    ("callbacks", "logger"),
    [
        (
            [{"_target_": "own_trainers.Freeze", "name": "layer.bias"}],
            {"_target_": "pytorch_lightning.loggers.CSVLogger", "save_dir": "logs"},
        ),
        (
            {"freeze": {"class_path": "own_trainers.Freeze", "init_args": {"name": "layer.bias"}}, "off": None},
            [{"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}],
        ),
    ],
)
def test_callbacks_and_a_logger_in_the_config(callbacks, logger, work):
    result = work(own("plain", "train", {"trainer": {"callbacks": callbacks, "logger": logger}}))
    assert weights(result)["layer.bias"] == 1 and (weights(result)["layer.weight"] != 1).all()
    assert Path(result.folder, "logs/lightning_logs/version_0/sample.txt").read_text() == "CSVLogger"


def test_callbacks_and_a_logger_as_objects(work):
    logger = WandbLogger()
    objects = {"callbacks": [runpy.run_path(str(FILE))["Freeze"]("layer.bias")], "logger": logger, "max_epochs": 2}
    recipe = recipe_for(f"{FILE}:plain", {"trainer": objects})
    assert recipe.trainer == {"callbacks": ["Freeze"], "logger": "WandbLogger", "max_epochs": 2}
    result = work(dataclasses.replace(own("plain", "train"), recipe=recipe))
    assert weights(result)["layer.bias"] == 1 and result.metrics["train/samples"] == 32
    assert logger._experiment is None


def test_a_class_that_does_not_exist(work):
    result = work(own("plain", recipe={"trainer": {"callbacks": [{"_target_": "own_trainers.Thaw"}]}}))
    assert result.status == "unsupported" and "recipe.trainer.callbacks" in result.reason and "Thaw" in result.reason


@pytest.mark.parametrize("fails", [False, True])
def test_checkpoint_callbacks_leave_their_folder_alone(fails, work, tmp_path):
    (folder := tmp_path / "project" / "saved").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    result = work(own("saving", args={"folder": str(folder), "fails": fails}))
    assert result.status == ("crashed" if fails else "ok"), result.traceback
    assert sorted(path.name for path in folder.parent.rglob("*")) == ["notes.txt", "saved"]


@pytest.mark.parametrize(
    ("args", "recipe", "metric", "goal"),
    [
        ({"logs": "val_SMAPE", "monitor": "val_SMAPE"}, {}, "val_SMAPE", "min"),
        ({"logs": "val_score", "monitor": "val_score", "mode": "max"}, {}, "val_score", "max"),
        ({"logs": "val_score", "monitor": "val_score", "mode": "max"}, {"goal": "min"}, "val_score", "min"),
        ({"logs": "val_gap"}, {"metric": "val_gap"}, "val_gap", "min"),
        ({"logs": "val_r2"}, {"metric": "val_r2"}, "val_r2", "max"),
        ({"logs": "val_SMAPE"}, {"metric": "val_SMAPE"}, "val_SMAPE", None),
        ({"logs": "val_SMAPE"}, {}, None, None),
    ],
)
def test_the_metric_and_its_direction_come_from_the_project(args, recipe, metric, goal, work):
    result = work(own("with_trainer", recipe=recipe, args={"arguments": {"max_epochs": 1}, **args}))
    assert (result.status, result.metric, result.goal) == ("ok", metric, goal)
    assert any("recipe.goal" in note for note in result.notes) == bool(metric and not goal)


@pytest.mark.parametrize(
    ("arguments", "options", "steps"),
    [
        ({"max_epochs": 3}, {}, 12),
        ({"max_steps": 6}, {}, 6),
        ({"max_epochs": 1}, {"max_steps": 10}, 10),
        ({"max_steps": 3}, {"max_epochs": 2}, 8),
        ({"max_epochs": 9, "min_epochs": 9, "check_val_every_n_epoch": 5}, {"max_steps": 2}, 2),
        ({"max_epochs": 9, "max_time": {"microseconds": 1}}, {"max_epochs": 2}, 8),
        ({"max_epochs": 2, "limit_train_batches": 3}, {}, 6),
        ({"fast_dev_run": True}, {}, 1),
        ({"fast_dev_run": True}, {"max_steps": 7}, 7),
    ],
    ids=str,
)
def test_the_length_is_the_projects_unless_one_is_given(arguments, options, steps, work):
    result = work(own("with_trainer", args={"arguments": arguments}, **options))
    assert result.metrics.get("train/samples") == 4 * steps and "val/loss" in result.metrics, result.reason
    pilot = work(own("with_trainer", "pilot", args={"arguments": arguments}, **options))
    unknown = "fast_dev_run" in arguments and not options
    assert pilot.status == "ok" and pilot.metrics.get("train/planned_steps") == (None if unknown else steps)


def test_max_steps_counts_a_step_of_two_optimizers_once(work):
    assert work(trial("gan", task="quality", max_steps=5)).metrics["train/samples"] == 5 * 8
    pilot = work(trial("gan", recipe={"trainer": {"max_steps": 40}}, task="pilot"))
    assert pilot.metrics["train/planned_steps"] == 20
    assert "train/planned_steps" not in work(trial("gan", task="pilot")).metrics


def test_timed_steps_outlast_every_limit(launcher, tmp_path):
    arguments = {"max_epochs": 1, "max_steps": 2, "max_time": {"microseconds": 1}, "num_sanity_val_steps": 0}
    job = launcher.start(own("with_trainer", "timed", args={"arguments": arguments, "monitor": "val_loss"}), tmp_path)
    try:
        until(lambda: launcher.wait(0) or job.ended or count_steps(tmp_path) > 40)
        assert not job.ended, job.outcome()
    finally:
        launcher.kill(job)


@pytest.mark.parametrize(("args", "differs"), [({}, False), ({"shuffle": True}, True), ({"dropout": 0.5}, True)])
def test_the_seed_digest_differs_only_where_the_seed_decides_something(args, differs, work):
    first, again, other = (work(own("plain", args=args, seed=seed, max_steps=1)).seed_digest for seed in (0, 0, 1))
    assert first and first == again and (first != other) == differs
