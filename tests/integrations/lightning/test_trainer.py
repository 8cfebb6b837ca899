import csv
import functools
import subprocess
import sys
import time
from pathlib import Path

import lightning
import projects
import pytest
import torch
from helpers import PROJECTS, QUIET, distance, exhaustive, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import trainperf
from trainperf import ConfigError, Settings
from trainperf.core.auto_memory import largest_that_fits
from trainperf.errors import OverBudget
from trainperf.records.rules import divisors


@pytest.mark.parametrize(
    "arguments", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}]
)
def test_default_settings_change_not_one_bit(arguments):
    build = functools.partial(projects.cnn, "batch", 0.3, count=50)
    assert distance(fit(build, {}, **arguments)[0], fit(build, **arguments)[0]) == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"precision": "bf16"}, {"precision": "16-mixed"}),
        ({"micro_batch_size": 4}, {"accumulate_grad_batches": 2}),
        ({"devices": 2}, {"devices": 1}),
        ({"strategy": "fsdp"}, {"strategy": "ddp"}),
    ],
)
def test_giving_one_thing_both_ways_names_both(ours, theirs):
    with pytest.raises(ConfigError, match=rf"Settings\({next(iter(ours))}.*Trainer\({next(iter(theirs))}"):
        trainperf.Trainer(Settings(**ours), **theirs)


def test_callbacks_loggers_and_checkpoints_go_on_working():
    logger, saver = CSVLogger("logs"), ModelCheckpoint("best", monitor="val_loss")
    callbacks = [saver, EarlyStopping("val_loss", patience=9)]
    chosen = {"channels_last": True, "checkpointing": "full", "fused_optimizer": True}
    module, trainer = fit(
        projects.cnn, chosen, logger=logger, callbacks=callbacks, enable_checkpointing=True, max_epochs=3
    )
    with Path(logger.log_dir, "metrics.csv").open() as file:
        assert {"val_acc", "speed/samples_per_s", "memory/peak_mb", "val/samples"} <= set(next(csv.reader(file)))
    assert len(callbacks) == 2
    assert trainer.metrics["val/samples"] == 13
    assert trainer.validate(module, projects.cnn()[2], verbose=False)[0]["val_loss"] > 0
    # Lightning's own Trainer resumes from our checkpoint.
    fresh, *data = projects.cnn()
    resumed = lightning.Trainer(**QUIET, max_epochs=4)
    resumed.fit(fresh, *data, ckpt_path=saver.best_model_path)
    assert resumed.global_step == 12 and not resumed.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_put_back(fails):
    def state():
        return torch.get_num_threads(), torch.backends.cuda.flash_sdp_enabled(), torch.get_float32_matmul_precision()

    before, (module, *data) = state(), projects.cnn()
    chosen = Settings(threads=5, attention="math", channels_last=True, checkpointing="full", micro_batch_size=4)
    callbacks = [LambdaCallback(on_train_epoch_end=lambda *_: 1 / (not fails))]
    trainer = trainperf.Trainer(chosen, **QUIET, max_epochs=1, callbacks=callbacks)
    with pytest.raises(ZeroDivisionError) if fails else torch.enable_grad():
        trainer.fit(module, *data)
    assert state() == before and trainer.accumulate_grad_batches == 1
    assert all(p.is_contiguous() for p in module.parameters())
    assert not any("forward" in vars(layer) for layer in module.modules())
    assert data[0].batch_size == 8


def test_limits_in_batches_keep_their_meaning_under_micro_batches():
    arguments = {"limit_train_batches": 2, "val_check_interval": 1}
    assert (
        distance(fit(projects.mlp, {"micro_batch_size": 2}, **arguments)[0], fit(projects.mlp, **arguments)[0]) < 1e-6
    )


def test_the_scheduler_waits_on_steps_that_fp16_skips():
    class Overflowing(projects.Supervised):
        def training_step(self, batch, batch_idx):
            return 50 * super().training_step(batch, batch_idx)

    module, trainer = fit(
        lambda: (Overflowing(projects.mlp()[0].model, 1e-4), *projects.loaders(6)), {"precision": "fp16"}, max_epochs=4
    )
    skipped = trainer.metrics["amp/skipped_steps"]
    assert 0 < skipped < 12
    assert trainer.metrics["amp/loss_scale"] == 65536 / 2**skipped
    assert module.lr_schedulers().last_epoch == 12 - skipped


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("own_fused", [False, True])
def test_clipping_works_with_a_fused_optimizer(precision, own_fused):
    class Fused(projects.Supervised):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5, fused=own_fused or None)

    def build():
        return Fused(projects.mlp()[0].model), *projects.loaders(6)

    module, _ = fit(build, {"precision": precision, "fused_optimizer": True}, gradient_clip_val=0.05)
    assert distance(module, fit(build, gradient_clip_val=0.05)[0]) < 2e-3 < 0.05 < distance(module, fit(build)[0])


def test_batchnorm_under_micro_batches_is_noted():
    assert "BatchNorm" in " ".join(fit(projects.batchnorm_cnn, {"micro_batch_size": 4})[1].notes)


def test_speed_leaves_out_warm_up_and_validation():
    spans = {"paused": 0.0}

    def pause(*_):
        start = time.perf_counter()
        time.sleep(0.3)
        spans["paused"] += time.perf_counter() - start

    def slow_start(trainer, *_):
        if trainer.global_step == 0:
            pause()

    start = time.perf_counter()
    callback = LambdaCallback(on_validation_start=pause, on_train_batch_start=slow_start)
    _, trainer = fit(projects.mlp, {}, callbacks=[callback], max_epochs=4, num_sanity_val_steps=0)
    clock, unpaused = trainer.trainperf.monitor.clock, time.perf_counter() - start - spans["paused"]
    assert trainer.metrics["speed/warmup_s"] >= 0.3
    assert (clock.steady.steps, clock.steady.samples) == (9, 63) and clock.steady.seconds < unpaused


def test_peak_memory_matches_a_count_by_hand():
    def build():
        return projects.Supervised(torch.nn.Linear(1024, 1024, bias=False)), projects.loaders(1024)[0]

    # 4 MiB each of weights, momentum and gradient; the batch and its activations are small.
    assert fit(build, {})[1].metrics["memory/peak_mb"] == pytest.approx(12, abs=0.3)


def test_activations_match_a_count_by_hand():
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 4))
        return projects.Supervised(model), projects.loaders(1024, count=1024, batch=256)[0]

    # Only Tanh's output is kept: 256 x 1024 floats.
    assert fit(build, {})[1].metrics["memory/activations_mb"] == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_the_largest_micro_batch_that_fits_is_found():
    build = functools.partial(projects.cnn, count=128, batch=64)
    whole = fit(build, {})[1].metrics["memory/peak_mb"] * 2**20
    module, trainer = fit(build, {"micro_batch_size": "auto"}, memory_budget=f"{int(0.45 * whole)}B")
    assert (trainer.applied["micro_batch_size"], trainer.applied["batch_size"]) == (16, 64)
    assert distance(module, fit(build)[0]) < 1e-5
    with pytest.raises(OverBudget, match="checkpointing"):
        fit(build, {"micro_batch_size": "auto"}, memory_budget="1kB")


@settings(max_examples=100, derandomize=True)
@given(st.integers(1, 720), st.integers(0, 50), st.integers(51, 900))
def test_the_search_finds_the_largest(batch, fixed, limit):
    assert largest_that_fits(divisors(batch), lambda size: fixed + size, limit) == max(
        n for n in divisors(batch) if fixed + n <= limit
    )


@pytest.mark.parametrize(
    "launch",
    [*exhaustive([], ["-m", "torch.distributed.run", "--nproc-per-node=2"]), "slurm"],
    ids=["script", "torchrun", "slurm"],
)
@pytest.mark.slow
def test_a_script_on_two_ranks(launch, monkeypatch):
    from helpers import free_port

    Path("train.py").write_text(
        f"import sys; sys.path.insert(0, {str(PROJECTS.parent)!r})\n"
        "import helpers, projects\n"
        "module, trainer = helpers.fit(projects.cnn, {'devices': 2, 'strategy': 'fsdp', 'micro_batch_size': 2})\n"
        "trainer.save_checkpoint('saved.ckpt')\n"
    )
    environment = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if launch == "slurm":
        job = ["SLURM_NTASKS=2", "SLURM_NTASKS_PER_NODE=2", "SLURM_JOB_NAME=train", "SLURM_NODEID=0"]
        commands = [
            ["env", *job, f"SLURM_PROCID={i}", f"SLURM_LOCALID={i}", sys.executable, "train.py"] for i in (0, 1)
        ]
    else:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={environment['MASTER_PORT']}"] if launch else []
        commands = [[sys.executable, *launch, *meeting, "train.py"]]
    assert [process.wait(300) for process in [subprocess.Popen(words) for words in commands]] == [0] * len(commands)
    assert distance(dict(torch.load("saved.ckpt")["state_dict"]), fit(projects.cnn)[0]) < 1e-5
