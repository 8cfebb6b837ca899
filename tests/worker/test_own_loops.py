"""Trials of scripts that train without a Lightning Trainer, or under a launcher. Each start takes seconds."""

import json
from pathlib import Path

import pytest
from helpers import distance, outbox, weights

from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.records.whole_run import WholeRun

LOOPS = "own_loops.py"


@pytest.fixture
def shape(monkeypatch):
    monkeypatch.setenv("SHAPE", str(path := outbox() / "shape"))
    return path.write_text


def survey(project, line, task="survey", **options):
    result = project.run(line, task=task, seconds=0.2, **options)
    assert result.status == "ok", f"{result.reason}\n{result.traceback}"
    return WholeRun.from_json(json.loads(Path(result.folder, WHOLE_RUN_FILE).read_text()))


def test_a_plain_loop_trains_as_it_would_and_nothing_after_it_runs(project, shape):
    shape("epochs")
    expected, before = project.real_weights(LOOPS), project.files()
    result = project.run(LOOPS)
    assert distance(weights(result), expected) == 0 and result.equivalence.verdict == "same"
    assert (result.metric, result.goal, result.metrics["train/samples"]) == ("train/loss", "min", 480)
    assert result.quality < result.curve[0][2] and {"speed/samples_per_s", "memory/peak_mb"} <= result.metrics.keys()
    assert project.run(LOOPS, max_epochs=2).metrics["train/samples"] == 192
    assert project.run(LOOPS, task="quality", max_steps=7, seed=0).metrics["train/samples"] == 56
    assert "micro_batch_size" in project.run(LOOPS, {"micro_batch_size": 2}, task="pilot").no_effect
    project.launcher.kill(project.time_for_a_while(LOOPS, samples=1000))

    run = survey(project, LOOPS)
    assert (run.counts.steps, run.counts.epochs, run.counts.validations, run.counts.is_known) == (60, 5, 5, True)
    assert run.validation_batches == 48 and run.loop.validation > 0.384 and run.start_s > 0
    assert [event["modules"] for event in project.events("loaded")][-1] == []
    assert len(project.events("start")) == 1 and not project.events("after_fit") and not project.events("atexit")
    assert project.files() == before


@pytest.mark.slow
def test_loops_of_other_shapes(project, shape):
    for name, steps, samples in [("one_epoch", 12, 8), ("counted", 40, 12), ("sliced", 36, 8), ("capped", 60, 4)]:
        shape(name)
        assert project.run(LOOPS).metrics["train/samples"] == steps * samples, name
        counts = survey(project, LOOPS).counts
        assert (counts.steps, counts.is_known) == (steps, True), name
        project.launcher.kill(project.time_for_a_while(LOOPS, samples=3 * steps * samples))
    assert "cannot make it longer" in str(project.run(LOOPS, max_steps=100).notes)
    shape("indexed")
    project.launcher.kill(project.time_for_a_while(LOOPS, samples=1000))

    shape("endless")
    assert not survey(project, LOOPS).counts.is_known and survey(project, LOOPS, max_epochs=3).counts.steps == 72
    assert project.run(LOOPS, max_epochs=2).metrics["train/samples"] == 192
    shape("counted")
    assert "Give max_steps" in project.run(LOOPS, max_epochs=1).reason
    assert "LightningModule" in project.run(LOOPS, task="inference_pilot").reason
    shape("failing")
    failed = project.run(LOOPS)
    assert failed.status == "crashed" and "KeyError" in failed.reason and "in failing" in failed.traceback
    shape("diverging")
    assert project.run(LOOPS).status == "diverged"
    assert len(project.events("start")) == 1 and not project.events("after_fit") and not project.events("atexit")


@pytest.mark.slow
def test_hugging_faces_trainer(project):
    line, before = "frameworks.py huggingface", project.files()
    result = project.run(line)
    assert (result.metric, result.goal, len(result.curve)) == ("val/accuracy", "max", 4), result.traceback
    assert result.metrics["train/samples"] == 384 and result.quality > 0.8
    short = project.run(line, task="quality", max_steps=5)
    assert short.metrics["train/samples"] == 40 and "eval_loss" in short.metrics
    assert project.run(line, max_epochs=1).metrics["train/samples"] == 96
    run = survey(project, line)
    assert (run.counts.steps, run.counts.validations, run.counts.checkpoints) == (48, 4, 4)
    assert run.validation_batches == 12 and run.checkpoint_s > 0 and run.loop.validation > 0
    project.launcher.kill(project.time_for_a_while(line, samples=1000))
    assert len(project.events("start")) == 1 and not project.events("after_fit") and project.files() == before


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        pytest.param("-m torch.distributed.run --nproc-per-node 2 frameworks.py ddp", 2, marks=pytest.mark.slow),
        pytest.param("-m accelerate.commands.launch --cpu frameworks.py accelerate", 1, marks=pytest.mark.exhaustive),
        pytest.param(
            "-m torch.distributed.run --nproc-per-node 2 frameworks.py accelerate", 2, marks=pytest.mark.exhaustive
        ),
        pytest.param("frameworks.py fabric", 2, marks=pytest.mark.exhaustive),
        pytest.param("-m torch.distributed.run frameworks.py lightning", 1, marks=pytest.mark.exhaustive),
        pytest.param("frameworks.py lightning", 1, marks=pytest.mark.exhaustive),
        pytest.param("frameworks.py lightning_module_in_a_loop", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_launchers_and_ranks(line, ranks, project):
    result = project.run(line)
    assert (result.metrics["train/samples"], result.applied["devices"]) == (384, ranks) and weights(result)
    counts = survey(project, line).counts
    assert counts.epochs == 4 and counts.is_known and not project.events("after_fit")
    if "run" in line:
        assert "chooses its ranks" in project.run(line, {"devices": 3}).reason
