"""Each setting has a case that shows it took effect, and that the weights and buffers match plain Lightning's."""

import dataclasses
import functools
import queue
import resource
from collections.abc import Callable
from pathlib import Path

import lightning
import projects
import pytest
import torch
from helpers import distance, fit, photo_folder
from torch.utils.data import get_worker_info

from trainperf import Settings
from trainperf.data import ImageFolderDataModule
from trainperf.data.images.with_dali import DaliBatches


class Spy(lightning.Callback):
    """Looks at the first training step from the inside."""

    def on_train_start(self, trainer, module):
        self.loader, self.calls, self.outputs, self.inputs = trainer.train_dataloader, 0, [], []
        # Recomputation takes back what a hook adds to a list, and cannot reach into a queue.
        self.dtypes = dtypes = queue.SimpleQueue()
        self.threads, self.benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
        self.tf32 = torch.get_float32_matmul_precision() == "high"
        self.fused = trainer.optimizers[0].param_groups[0].get("fused")
        self.weight = next(module.parameters()).detach().clone()
        if trainer.__class__ is not lightning.Trainer and trainer.settings.compile == "none":
            leaf = [m for m in module.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)][1]
            leaf.register_forward_hook(lambda _, args, output: dtypes.put(output.dtype))
            leaf.register_forward_hook(lambda _, args, output: setattr(self, "forwarded", len(output)))
        # A large block needs no new pages if an earlier one was kept. Small ones can split the first few.
        pooled, self.faults = trainer.__class__ is not lightning.Trainer and trainer.settings.allocator == "pooled", []
        for _ in range(20 * pooled):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(2**24)
            self.faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.inputs.append(batch[0])

    def on_after_backward(self, trainer, module):
        self.outputs += [(self.dtypes.get(), trainer.global_step) for _ in range(self.dtypes.qsize())]
        self.calls = self.calls or len(self.outputs)
        if not trainer.global_step:
            self.last_forward = getattr(self, "forwarded", None)


def folder():
    root = Path("photos") if Path("photos").exists() else photo_folder("photos", 4, 4)
    return projects.cnn()[0], ImageFolderDataModule(root, 12, batch_size=2)


def is_nhwc(tensor):
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


@dataclasses.dataclass
class Case:
    settings: dict
    took_effect: Callable
    tolerance: float = 1e-5
    build: Callable = projects.batchnorm_cnn
    plain: Callable | None = None
    marks: tuple = ()


CASES = [
    Case({"precision": "bf16"}, lambda spy, _: spy.outputs[0][0] == torch.bfloat16, 0.005),
    Case(
        {"precision": "fp16"},
        lambda spy, trainer: spy.outputs[0][0] == torch.float16 and trainer.metrics["amp/loss_scale"] == 65536,
        0.005,
    ),
    Case({"channels_last": True}, lambda spy, _: is_nhwc(spy.weight) and is_nhwc(spy.inputs[0])),
    Case({"checkpointing": "full"}, lambda spy, _: spy.calls == 2, 0, functools.partial(projects.cnn, "batch", 0.3)),
    Case({"checkpointing": "selective"}, lambda spy, _: spy.calls == 2, 0),
    Case({"batch_size": 6}, lambda spy, _: len(spy.inputs[0]) == 6, 0, plain=lambda: projects.cnn("batch", batch=6)),
    Case(
        {"micro_batch_size": 2},
        lambda spy, trainer: spy.last_forward == 2 and len(spy.inputs[0]) == 8 and trainer.global_step == 6,
        build=projects.cnn,
    ),
    Case(
        {"compile": "default"},
        lambda _, trainer: trainer.applied["compile"] == "default",
        1e-4,
        marks=(pytest.mark.slow,),
    ),
    Case(
        {"compile": "default", "checkpointing": "full"},
        lambda _, trainer: not trainer.no_effect,
        1e-4,
        marks=(pytest.mark.slow,),
    ),
    Case({"fused_optimizer": True}, lambda spy, _: spy.fused),
    Case(
        {"cudnn_benchmark": True}, lambda spy, trainer: not spy.benchmark and "cudnn_benchmark" in trainer.no_effect, 0
    ),
    Case(
        {"cudnn_benchmark": True, "accelerator": "cuda"}, lambda spy, _: spy.benchmark, 0.005, marks=(pytest.mark.gpu,)
    ),
    Case({"precision": "tf32", "accelerator": "cuda"}, lambda spy, _: spy.tf32, 0.005, marks=(pytest.mark.gpu,)),
    Case({"attention": "math"}, lambda _, trainer: trainer.applied["attention"] == "math", build=projects.transformer),
    Case(
        {"attention": "flash"}, lambda _, trainer: trainer.applied["attention"] == "flash", build=projects.transformer
    ),
    Case({"allocator": "pooled"}, lambda spy, _: min(spy.faults) < 20, 0),
    Case({"threads": 3}, lambda spy, _: spy.threads == 3),
    Case({"accelerator": "cpu"}, lambda spy, _: spy.weight.is_cpu, 0),
    Case({"accelerator": "cuda"}, lambda spy, _: spy.weight.is_cuda, 0.005, marks=(pytest.mark.gpu,)),
    Case({"workers": 2}, lambda spy, _: spy.loader.num_workers == 2, 0),
    Case({"workers": 1, "prefetch": 5}, lambda spy, _: spy.loader.prefetch_factor == 5, 0),
    Case({"loader": "dali"}, lambda spy, _: isinstance(spy.loader.prepare(), DaliBatches), 0.01, folder),
    Case({"cache": "ram"}, lambda spy, _: "/proc/" in spy.loader.plan.source.records.path, 0.01, folder),
    Case({"cache": "disk"}, lambda spy, _: Path(spy.loader.plan.source.records.path).is_file(), 0.01, folder),
]
# These need several processes. The named tests check the same two things.
ELSEWHERE = {
    "devices": "trainer/test_ranks.py::test_ranks_train_the_same_model",
    "strategy": "trainer/test_ranks.py::test_ranks_train_the_same_model",
    "tensor_parallel": "trainer/test_ranks.py::test_ranks_train_the_same_model",
    "num_nodes": "supervisor/test_nodes.py::test_two_nodes_make_one_run",
}


def test_every_setting_has_a_case():
    for key, place in ELSEWHERE.items():
        file, name = place.split("::")
        source = (Path(__file__).parents[1] / file).read_text()
        assert f"def {name}(" in source and key in source
    covered = {key for case in CASES for key in case.settings} | set(ELSEWHERE)
    assert covered == {field.name for field in dataclasses.fields(Settings)}


@pytest.mark.parametrize("case", [pytest.param(c, marks=c.marks, id=str(c.settings)) for c in CASES])
def test_takes_effect_and_keeps_parity(case):
    spy = Spy()
    module, trainer = fit(case.build, case.settings, callbacks=[spy], num_sanity_val_steps=0)
    assert case.took_effect(spy, trainer)
    plain, _ = fit(case.plain or case.build, num_sanity_val_steps=0)
    assert distance(module, plain) <= case.tolerance
    # Parity means something only if training moved the weights much further than the tolerance.
    lightning.seed_everything(0, verbose=False)
    trained, untrained = (dict(side.requires_grad_(False).named_parameters()) for side in (plain, case.build()[0]))
    assert distance(trained, untrained) > 10 * max(case.tolerance, 1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"precision": "tf32"}, {"channels_last": True}, {"checkpointing": "full"}, {"attention": "math"}, {"prefetch": 4}],
    ids=str,
)
def test_a_setting_that_changes_nothing_says_so(settings):
    (key,) = settings
    with pytest.warns(UserWarning, match=f"{key} had no effect"):
        _, trainer = fit(projects.mlp, settings)
    assert list(trainer.no_effect) == [key]
    assert trainer.applied[key] == getattr(Settings(), key)


def test_workers_really_load():
    class Where(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, i):
            assert get_worker_info().num_workers == 2
            return torch.zeros(6), 0

    _, trainer = fit(lambda: (projects.mlp()[0], torch.utils.data.DataLoader(Where(), 4)), {"workers": 2})
    assert trainer.global_step == 4
