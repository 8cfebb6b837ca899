"""What CUDA graphs need of a Trainer. The compiler is a stand-in that notes its mode, and the device is a CPU."""

from types import SimpleNamespace
from unittest import mock

import lightning
import projects
import pytest
import torch
from helpers import fit, trial

import trainperf
from trainperf.integrations.torch import optimize as plain_loops
from trainperf.measure.memory import MB, device_peak
from trainperf.records.applied import Ledger
from trainperf.techniques import compile as compiling
from trainperf.techniques.compile import records_graphs
from trainperf.techniques.order import record_what_ran

pytestmark = pytest.mark.filterwarnings("ignore:compile")
CUDA = torch.device("cuda", 0)


@pytest.fixture
def modes(monkeypatch):
    """The modes that torch.compile is given, on a device that could record graphs."""
    given, as_on_cuda = set(), lambda mode, device: records_graphs(mode, CUDA)
    monkeypatch.setattr(torch, "compile", lambda function, mode: given.add(mode) or function)
    for module in (compiling, plain_loops):
        monkeypatch.setattr(module, "records_graphs", as_on_cuda)
    return given


SCHEDULE = lightning.pytorch.callbacks.GradientAccumulationScheduler({1: 2})


@pytest.mark.parametrize(
    ("asked", "used"), [("reduce-overhead", "default"), ("max-autotune", "max-autotune-no-cudagraphs")]
)
@pytest.mark.parametrize(
    ("build", "settings", "arguments"),
    [
        (projects.mlp, {}, {"accumulate_grad_batches": 2}),
        (projects.mlp, {}, {"callbacks": [SCHEDULE]}),
        (projects.mlp, {"micro_batch_size": 2}, {}),
        (projects.gan, {}, {}),
    ],
)
def test_no_graphs_where_gradients_outlive_a_forward_pass(asked, used, build, settings, arguments, modes):
    _, trainer = fit(build, {"compile": asked} | settings, **arguments)
    assert modes == {used}
    assert any(note.startswith(f"compile={asked} runs without CUDA graphs") for note in trainer.notes)


def test_no_graphs_on_sharded_weights():
    assert (
        compiling.why_no_graphs(SimpleNamespace(adapter=SimpleNamespace(is_sharded=True))) == "the weights are sharded"
    )


def test_each_batch_begins_a_step(modes, monkeypatch):
    events = []
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: events.append("begin"))

    class Watched(projects.Supervised):
        def forward(self, x):
            events.append("forward")
            return super().forward(x)

    _, trainer = fit(lambda: (Watched(projects.mlp()[0].model), *projects.loaders(6)), {"compile": "reduce-overhead"})
    assert modes == {"reduce-overhead"} and not trainer.notes
    assert events == ["begin", "forward"] * (2 + 2 * (3 + 2))


def test_an_overwritten_output_is_explained(modes):
    class Keeps(projects.Supervised):
        def on_validation_epoch_end(self):
            raise RuntimeError("Error: accessing tensor output of CUDAGraphs that has been overwritten by a later run.")

    with pytest.raises(trainperf.Unsupported, match="Clone that tensor, or use compile=default"):
        fit(lambda: (Keeps(projects.mlp()[0].model), *projects.loaders(6)), {"compile": "max-autotune"})


def test_a_plain_loop_is_warned(modes):
    with pytest.warns(UserWarning, match="If your loop accumulates gradients"):
        trainperf.optimize(torch.nn.Linear(1, 1), compile="reduce-overhead")


def test_the_peak_counts_the_graphs_pool():
    def segment(device, pool, total, allocated):
        return {"device": device, "segment_pool_id": pool, "total_size": total * MB, "allocated_size": allocated * MB}

    segments = [segment(0, (0, 0), 900, 100), segment(0, (0, 1), 500, 20), segment(1, (0, 1), 70, 0)]
    with mock.patch.multiple(torch.cuda, memory_snapshot=lambda: segments, max_memory_allocated=lambda _: 120 * MB):
        assert device_peak(CUDA) == (120 + 480) * MB


@pytest.mark.parametrize(
    ("mode", "is_missed"), [("reduce-overhead", False), ("max-autotune", False), ("default", True)]
)
def test_a_replay_does_not_pass_for_a_model_without_attention(mode, is_missed):
    ledger = Ledger(trainperf.Settings(compile=mode, attention="flash"))
    record_what_ran(
        ledger, SimpleNamespace(device=CUDA, attention_kernels=set, ran_compiled_code=lambda: True), torch.nn.Module()
    )
    assert ("attention" in ledger.no_effect) == is_missed


def validates_compiled():
    """Fails as a block under CUDA graphs would: only in validation, and only when it is compiled."""
    compile = torch.compile
    torch.compile = lambda function, mode: compile(function, backend="eager")

    class Fragile(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (torch.nan if torch.compiler.is_compiling() and not self.training else 1)

    class Checked(projects.Supervised):
        def validation_step(self, batch, batch_idx):
            assert self(batch[0]).isfinite().all(), "compiled validation"

    return Checked(Fragile(6, 4)), *projects.loaders(6, count=64)


def test_tune_validates_the_winner_as_it_will_ship(work):
    result = work(trial(f"{__file__}:validates_compiled", {"compile": "default"}, task="quality", max_epochs=1))
    assert "compiled validation" in result.switched_off["compile"]
