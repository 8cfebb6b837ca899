"""The activation figure counts what a forward pass keeps, whatever else is freed meanwhile."""

import pytest
import torch
from lightning_fabric.utilities.apply_func import convert_tensors_to_scalars
from torch import nn

from trainperf.measure.audit import OperatorAudit
from trainperf.measure.memory_probe import MemoryProbe
from trainperf.measure.trace import StepTrace
from trainperf.records import metrics

MB_OF_FLOATS = 2**18


def probe_on(device):
    return MemoryProbe(nn.Linear(1, 1), [], None, torch.device(device))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_of_an_earlier_profile_that_are_freed_in_the_forward_pass(device):
    earlier = StepTrace(torch.device(device))
    garbage = torch.empty(8 * MB_OF_FLOATS, device=device)
    earlier.stop()
    probe = probe_on(device)
    probe.mark("forward")
    del garbage
    kept = torch.empty(2 * MB_OF_FLOATS, device=device)
    probe.mark("loss")
    figures = probe.finish()
    assert figures[metrics.ACTIVATIONS_MB] == kept.nbytes / 2**20 == 2 and figures[metrics.PEAK_MB] >= 2


def test_the_largest_pass_counts_and_gradients_do_not():
    probe = probe_on("cpu")
    gradients = [torch.empty(8 * MB_OF_FLOATS)]
    for size in (1, 3, 2):
        probe.mark("forward")
        gradients.clear()  # zero_grad under manual optimization
        activations, _ = torch.empty(size * MB_OF_FLOATS), torch.empty(9 * MB_OF_FLOATS).numel()
        probe.mark("loss")
        gradients.append(torch.empty(8 * MB_OF_FLOATS))
        del activations
    assert probe.finish()[metrics.ACTIVATIONS_MB] == 3


def test_a_wait_inside_pytorch_lightning_is_not_blamed_on_the_caller():
    audit = OperatorAudit(nn.Identity())
    with audit.watching():
        convert_tensors_to_scalars(torch.ones(()))
        assert not audit.syncs
        torch.ones(()).item()
    assert [line.rpartition(":")[0] for line in audit.syncs] == [__file__]
