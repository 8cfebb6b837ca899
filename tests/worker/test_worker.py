import subprocess
import sys
from pathlib import Path

import projects
import pytest
import torch
from helpers import distance, fit, trial, weights

from trainperf.records.trial import RESUME_FILE
from trainperf.worker.quality import goal_of, plain_names


def test_a_trial_trains_as_lightning_does_and_reports_the_usual_metrics(work):
    result = work(trial("cnn", args={"norm": "batch", "dropout": 0.2}, max_epochs=2, check=True))
    module, trainer = fit(lambda: projects.cnn("batch", 0.2))
    assert distance(weights(result), module) < 1e-6
    assert result.metrics["val/accuracy"] == pytest.approx(float(trainer.callback_metrics["val_acc"]))
    assert (result.metric, result.goal, result.metrics["val/samples"]) == ("val/accuracy", "max", 13)
    assert result.metrics["check/gradient_error"] == 0
    usual = "speed/samples_per_s speed/step_ms speed/data_wait speed/warmup_s speed/mfu memory/peak_mb memory/host_mb"
    assert all(result.metrics[name] > 0 for name in [*usual.split(), "train/loss", "val/loss"])


def test_max_steps_counts_optimizer_steps_and_still_validates(work):
    result = work(trial("mlp", {"micro_batch_size": 2}, max_steps=2))
    assert result.metrics["train/samples"] == 16 and result.metrics["val/samples"] == 13


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("raise", "crashed", "KeyError"),
        ("SIGSEGV", "crashed", "SIGSEGV"),
        ("SIGTERM", "crashed", "SIGTERM"),
        ("memory", "oom", "micro_batch_size"),
        ("diverge", "diverged", "learning rate"),
    ],
)
def test_failures_are_told_apart(fault, status, reason, work):
    result = work(trial("faulty", args={"fault": fault}, max_epochs=3))
    assert result.status == status and reason in result.reason
    if fault == "raise":
        assert "projects.py" in result.traceback.splitlines()[1]


def test_passing_the_memory_budget_is_oom(work):
    result = work(trial("mlp", args={"width": 50_000}, memory_budget="2MB"))
    assert result.status == "oom" and "memory_budget" in result.reason


@pytest.mark.parametrize(
    ("name", "settings", "args", "warns"),
    [
        ("contrastive", {"micro_batch_size": 4}, {}, True),
        ("batchnorm_cnn", {"micro_batch_size": 2}, {}, True),
        ("cnn", {"micro_batch_size": 2, "channels_last": True}, {"dropout": 0.5}, False),
        ("cnn", {"precision": "fp16"}, {}, False),
        # At 16 px, torch's bf16 gradients are really wrong on some CPUs: see docs/troubleshooting.md.
        (
            "trainperf.recipes.resnet:build",
            {"precision": "bf16", "batch_size": 8},
            {"data": {"name": "digits", "size": 32}},
            False,
        ),
    ],
)
@pytest.mark.slow
def test_the_equivalence_check_warns_of_real_changes_only(name, settings, args, warns, work):
    result = work(
        trial(name, settings, args, recipe={"trainer": {"limit_val_batches": 0}}, max_steps=2, save="none", check=True)
    )
    assert result.metrics["check/gradient_error"] > 0
    assert any("Gradients differ" in note for note in result.notes) == warns


def test_a_metric_of_any_name(work):
    named = work(trial("mlp", recipe={"metric": "val_loss"}))
    assert (named.metric, named.goal) == ("val_loss", "min") and named.quality == named.metrics["val/loss"]
    assert "Did you mean val_loss" in work(trial("mlp", recipe={"metric": "val_los"})).reason
    assert plain_names(["valid/Acc@1", "acc5", "loss_val"]) == {"val/accuracy": "valid/Acc@1", "val/loss": "loss_val"}
    assert [goal_of(name) for name in ("val_mAP", "val/RMSE", "valLoss", "terrain_f1")] == ["max", "min", "min", "max"]


def test_a_file_with_siblings_and_the_older_package_name(tmp_path, work):
    (folder := tmp_path / "my project").mkdir()
    (folder / "nets.py").write_text(
        "import pytorch_lightning as pl, torch\n"
        "from pytorch_lightning.callbacks import EarlyStopping\n"
        "class Net(pl.LightningModule):\n"
        "    def __init__(self):\n"
        "        super().__init__(); self.save_hyperparameters(); self.layer = torch.nn.Linear(2, 1)\n"
        "    def training_step(self, batch, i):\n"
        "        self.logger.experiment.add_scalar('x', 1); return self.layer(batch).square().mean()\n"
        "    def configure_optimizers(self): return torch.optim.RMSprop(self.parameters())\n"
    )
    (folder / "train.py").write_text(
        "import torch\nfrom nets import Net\n"
        "def build(): return Net(), torch.utils.data.DataLoader(torch.ones(8, 2), 2), None\n"
    )
    result = work(trial(f"{folder}/train.py:build", {"fused_optimizer": True}))
    assert (result.status, result.metric) == ("ok", None)
    assert "RMSprop" in result.no_effect["fused_optimizer"]
    assert "Did you mean build" in work(trial(f"{folder}/train.py:biuld")).reason


@pytest.mark.parametrize("settings", [{}, {"workers": 1}, {"devices": 2, "strategy": "fsdp"}], ids=str)
def test_a_resumed_trial_ends_with_the_same_weights(settings, work, launcher, tmp_path):
    broken = work(trial("faulty", settings, {"fault": "raise"}, max_epochs=3))
    healthy = trial("faulty", settings, max_epochs=3)
    (folder := tmp_path / "again").mkdir()
    Path(broken.folder, RESUME_FILE).rename(folder / RESUME_FILE)
    job = launcher.start(healthy, folder)
    while not job.ended:
        launcher.wait(1)
    resumed, unbroken = job.outcome(), work(healthy)
    assert distance(weights(resumed), weights(unbroken)) == 0
    assert resumed.metrics["train/samples"] == 63 and len(resumed.curve) == 3
    assert '"step": 0, "total": 6' in (folder / "events.jsonl").read_text()


def test_the_checkpoint_to_resume_from_loads_with_weights_only(work):
    result = work(trial("patient", max_epochs=3, check=True))
    assert result.status == "ok" and "check/gradient_error" in result.metrics
    assert "optimizer_states" in torch.load(Path(result.folder, RESUME_FILE), weights_only=True)


@pytest.mark.slow
def test_the_worker_side_needs_no_hydra_mlflow_or_dali():
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['hydra', 'mlflow', 'nvidia.dali', 'simplejpeg', 'pynvml']))\n"
        "import trainperf, trainperf.worker.elastic\n"
        "from trainperf.recipes import convnet\n"
        "trainperf.Trainer(max_steps=2, logger=False, enable_checkpointing=False).fit(*convnet.build())\n"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
