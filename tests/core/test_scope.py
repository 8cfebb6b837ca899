"""Which runs get which settings, and what a file from `tune` says about that."""

import json
import re
import warnings
from pathlib import Path

import lightning
import projects
import pytest
import torch
from helpers import QUIET
from torch import nn

import trainperf
from trainperf import Settings
from trainperf.core.scope import Scope
from trainperf.integrations.lightning.attach import attach_what_works
from trainperf.measure.shapes import ShapeRecorder
from trainperf.records.shapes import describe_workload
from trainperf.settings import load_settings


class Predicting(projects.Supervised):
    def predict_step(self, batch, batch_idx):
        return self.model(batch[0])


def new_trainer():
    return lightning.Trainer(accelerator="cpu", max_steps=2, **QUIET)


def tuned_file(text, workload=None):
    Path("tuned.yaml").write_text(f"version: 1\ntuned_for: null\nworkload: {json.dumps(workload)}\n{text}")
    return "tuned.yaml"


def test_a_named_precision_reaches_an_evaluation_alone_and_not_one_after_a_fit():
    module, loader = Predicting(nn.Linear(6, 4)), projects.loaders(6)[0]
    trainer = trainperf.attach(new_trainer(), Settings(precision="bf16"))
    assert trainer.predict(module, loader)[0].dtype == torch.bfloat16
    trainer.fit(module, loader)
    assert trainer.predict(module, loader)[0].dtype == torch.float32
    assert trainer.trainperf.applied["precision"] == "bf16"
    assert trainperf.attach(trainer, Settings(precision="bf16")).predict(module, loader)[0].dtype == torch.bfloat16


def test_a_tuned_precision_reaches_no_evaluation():
    trainer = trainperf.attach(new_trainer(), tuned_file("precision: bf16\n"))
    with pytest.warns(UserWarning, match="it was tuned for training"):
        assert trainer.predict(Predicting(nn.Linear(6, 4)), projects.loaders(6)[0])[0].dtype == torch.float32


def test_a_later_fit_gets_tuned_settings_only_for_the_same_model():
    settings = Settings.load(tuned_file("fused_optimizer: true\ndevices: 1\nworkers: 1\n")).with_changes(workers=2)
    scope = Scope()
    assert not scope.left_out(settings, nn.Linear(6, 4), is_training=True)
    scope.add_first_model(nn.Linear(6, 4))
    assert not scope.left_out(settings, nn.Linear(6, 4), is_training=True)
    assert list(scope.left_out(settings, nn.Linear(6, 5), is_training=True)) == ["fused_optimizer"]


@pytest.mark.parametrize(
    ("text", "overrides", "guard"),
    [
        ("tuned_for: null\nprecision: bf16", {}, "strict"),  # as releases before the guard wrote it
        ("tuned_for: null\nprecision: bf16", {"precision": "bf16"}, "default"),
        ("tuned_for: null\nprecision: fp32", {}, "default"),
        ("precision: bf16", {}, "default"),
        ("tuned_for: null\nworkload: null\nprecision: bf16", {}, "default"),  # the user gave it to tune
        ("tuned_for: null\nworkload: null\nprecision: bf16\nguard: strict", {"workers": 2}, "strict"),
        ("tuned_for: null\nworkload: null\nprecision: bf16\nguard: strict", {"precision": "fp16"}, "default"),
        ("tuned_for: null\nprecision: bf16", {"precision": "fp16", "guard": "strict"}, "strict"),
        ("precision: bf16\nguard: strict", {"precision": "fp16"}, "strict"),
    ],
)
def test_a_precision_is_strict_if_tune_chose_it(text, overrides, guard):
    (file := Path("settings.yaml")).write_text(text)
    assert Settings(**load_settings(file, overrides)).guard == guard
    assert Settings.load(file).with_changes(**overrides).guard == guard


@pytest.mark.parametrize(
    ("classes", "size", "batch", "said"),
    [(4, 5, 8, None), (40, 5, 8, "parameters"), (4, 5, 4, "batches of 8"), (4, 9, 8, r"shape \[\*,3,5,5\]")],
)
def test_a_tuned_file_says_when_it_meets_another_workload(classes, size, batch, said):
    def model(classes):
        return nn.Sequential(nn.Conv2d(3, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    recorder = ShapeRecorder()
    for each in projects.loaders(3, 5, 5, count=64)[0]:
        recorder.record_batch(each)
    recorder.record_model(model(4))
    trainer = trainperf.attach(new_trainer(), tuned_file("threads: 1", describe_workload(recorder.shapes(), 8)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(Predicting(model(classes)), projects.loaders(3, size, size, batch=batch)[0])
    found = [str(warning.message) for warning in caught if "tuned for" in str(warning.message)]
    assert [bool(re.search(said, text)) for text in found] == [True] * bool(said)


@pytest.mark.parametrize(
    ("given", "dropped"),
    [
        ({"tensor_parallel": 2}, ["tensor_parallel"]),
        ({"devices": (0, 1)}, ["devices"]),
        ({"precision": "int8"}, ["precision"]),
        ({"batch_size": 10, "micro_batch_size": 4}, ["micro_batch_size"]),
    ],
)
def test_under_exec_a_setting_that_cannot_be_attached_is_dropped(given, dropped):
    attachment = attach_what_works(trainer := new_trainer(), Settings(fused_optimizer=True, **given), ())
    trainer.fit(*projects.mlp())
    assert list(attachment.no_effect) == dropped and attachment.applied["fused_optimizer"] and trainer.global_step == 2


def test_under_exec_a_batch_size_is_never_dropped():
    trainer = lightning.Trainer(accelerator="cpu", devices=2, **QUIET)
    with pytest.raises(trainperf.Unsupported, match="does not split over 2 devices"):
        attach_what_works(trainer, Settings(batch_size=9), ())
