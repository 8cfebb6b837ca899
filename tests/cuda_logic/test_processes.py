"""Forks, Slurm, NCCL's habits and a device that runs out of memory, each with a stand-in."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import projects
import pytest
import simulated
import torch
from helpers import QUIET, examined, trial
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import trainperf
from trainperf.core import monitor
from trainperf.integrations.lightning.attach import attach_in
from trainperf.integrations.lightning.checkpoints import gathered
from trainperf.integrations.lightning.rehearsal import side_trainer
from trainperf.measure import clock
from trainperf.measure.trace import StepTrace
from trainperf.records import nodes
from trainperf.supervisor.launcher import Launcher
from trainperf.techniques.checkpointing import _states as recomputed_blocks


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16", "tf32"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_making_a_trainer_leaves_cuda_alone(precision, strategy):
    settings = trainperf.Settings(precision=precision, accelerator="cuda", devices=2, strategy=strategy)
    with simulated.gpus_that_must_not_start(2):
        assert trainperf.Trainer(settings, **QUIET).device_ids == [0, 1]


def imports_torchao(folder):
    assert not torch.cuda.is_initialized()
    sys.path.insert(0, folder)
    import torchao  # noqa: F401

    torch.cuda._initialized = False
    return projects.mlp()


@pytest.mark.slow
def test_a_preloaded_library_that_starts_cuda_spoils_no_trial(tmp_path, monkeypatch):
    Path("torchao.py").write_text("import torch\ntorch.cuda._initialized = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    launcher, outcomes = Launcher(root=Path()), []
    for name in "ab":
        Path(name).mkdir()
        job = launcher.start(trial(f"{__file__}:imports_torchao", args={"folder": str(tmp_path)}), Path(name))
        while not job.ended:
            launcher.wait(1)
        outcomes.append(job.outcome())
    launcher.close()
    assert [outcome.status for outcome in outcomes] == ["ok", "ok"], outcomes[1].reason


def test_shards_that_teardown_moved_to_the_host_are_gathered_on_the_device():
    with simulated.fake_process_group(2), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda")
        shard = DTensor.from_local(torch.zeros(2, 3, device="cuda"), mesh, [Shard(0)], run_check=False).to("cpu")
        assert shard.to_local().is_cpu and shard.to_local().fake_mode is mode
        real, gathered_on = DTensor.full_tensor, []

        def full_tensor(tensor):
            gathered_on.append(tensor.to_local().device.type)
            return real(tensor)

        with mock.patch.object(DTensor, "full_tensor", full_tensor):
            whole = gathered({"weight": shard})["weight"]
    assert gathered_on == ["cuda"] and whole.is_cpu and whole.shape == (4, 3)


@pytest.fixture
def first_of_two_ranks(monkeypatch):
    """Attaches settings to a Trainer on torch's fake process group."""
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("trainperf._utils.world.World.gather", lambda _, value: [value, value])
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", lambda *_, **__: None)
    monkeypatch.setattr(
        "trainperf.techniques.order.allow_unused_weights", lambda *_: None
    )  # it would wait for a real peer

    def make(module, **settings):
        trainer = side_trainer(module, accelerator="cpu", limit_val_batches=1, num_sanity_val_steps=0)
        trainer.fit_loop.max_epochs = 2
        attach_in(TorchElasticEnvironment(), trainer, trainperf.Settings(devices=2, **settings))
        return trainer

    threads = torch.get_num_threads()
    with simulated.fake_process_group(2):
        yield make
    torch.set_num_threads(threads)


def test_validating_before_a_fit_under_fsdp_where_lightning_would_use_inference_mode(first_of_two_ranks):
    module, train, val = projects.cnn()
    trainer = first_of_two_ranks(module, strategy="fsdp")
    trainer.validate(module, val, verbose=False)
    trainer.fit(module, train, val)
    assert trainer.global_step == 6


def test_kernels_are_traced_last_after_a_barrier_and_apart_from_the_memory_scan(first_of_two_ranks, monkeypatch):
    module, train, _ = projects.mlp()
    trainer, events = first_of_two_ranks(module, strategy="fsdp"), []
    start, barrier = StepTrace.__init__, trainer.strategy.barrier

    def note(event):
        if trainer.state.stage == "train":
            events.append((trainer.global_step, event))

    def trace(self, device, kernels=False):
        note("kernels" if kernels else "operators")
        start(self, device)

    monkeypatch.setattr(StepTrace, "__init__", trace)
    monkeypatch.setattr(trainer.strategy, "barrier", lambda *args: note("barrier") or barrier(*args))
    monkeypatch.setattr(monitor, "host_bytes", lambda **_: note("scan") or 1)
    # Only the monitor takes the device to have a queue.
    monkeypatch.setattr(monitor, "clock", SimpleNamespace(has_queue=lambda device: True))
    assert not clock.has_queue(module.device)
    trainer.fit(module, train)
    within = [event for event in events if event[0] in (1, 2, 4, 5)]
    assert within == [(1, "scan"), (2, "operators"), (2, "barrier"), (5, "kernels"), (5, "barrier")]
    assert trainer.trainperf.monitor.clock.steady.steps == 2


def test_rehearsals_under_sbatch(work):
    target, args = f"{simulated.__file__}:under_sbatch", {"function": "cnn"}
    result = work(trial(target, {"micro_batch_size": "auto", "channels_last": True}, args, check=True))
    assert result.status == "ok" and not [note for note in result.notes if "not measured" in note], result.reason
    assert result.equivalence.verdict == "same"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NODELIST": "gpu[03-05,09],cpu[1-2]", "SLURM_JOB_ID": "1234567"}, ("gpu03", 19567)),
        ({"SLURM_NODELIST": "rack[2]-n[7-9]"}, ("rack2-n7", 12910)),
        ({"SLURM_NODELIST": "a,b", "MASTER_ADDR": "b", "MASTER_PORT": "5"}, ("b", 5)),
    ],
)
def test_where_slurm_s_nodes_meet(variables, expected):
    with mock.patch.dict(os.environ, {"SLURM_NODEID": "1"} | variables, clear=True):
        assert (nodes.master_address(2), nodes.node_rank()) == (expected, 1)


def fits_only_recomputed(most, kills=False):
    """Without checkpointing, more than `most` samples at once do not fit the device."""

    class Cramped(projects.Supervised):
        def training_step(self, batch, batch_idx):
            if not recomputed_blocks(self) and len(batch[0]) > most:
                if kills:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().training_step(batch, batch_idx)

    module, *data = projects.cnn(count=64, batch=16)
    return Cramped(module.model), *data


def cramped(task, **args):
    return trial(f"{__file__}:fits_only_recomputed", {"checkpointing": "full"}, args, task=task, check=True)


def test_the_check_shrinks_to_fit(work):
    assert work(cramped("train", most=4)).equivalence.verdict == "same"


@pytest.mark.parametrize(("kills", "profiled"), [(False, 4), (True, 0)])
def test_diagnose_shrinks_to_fit_or_keeps_what_it_has(kills, profiled, untracked):
    found = examined(untracked, cramped("train", most=4, kills=kills))
    assert found.phases["forward"] > 0 and found.evidence["profiled_samples"] == profiled
    assert any("were not measured" in note for note in found.notes) == kills
