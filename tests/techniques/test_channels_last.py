"""Code that was written for the usual layout trains the same under channels_last, or the setting ends."""

import gc
import weakref

import lightning as L
import pytest
import torch
from helpers import distance, fit
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import trainperf

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(L.LightningModule):
    def __init__(self, flatten, after_step, shape):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 4 * 4, 2)
        self.flatten, self.after_step, self.shape, self.layouts = flatten, after_step, shape, []

    def training_step(self, batch, index):
        features = self.conv(batch[0].view(-1, 3, 6, 6) if batch[0].dim() == 5 else batch[0])
        self.layouts.append(not features.is_contiguous())
        return F.cross_entropy(self.head(self.flatten(features)), batch[1].flatten())

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.after_step(self.conv)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(*self.shape, 3, 6, 6), torch.randint(2, self.shape)), 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def both(flatten=lambda x: x.flatten(1), after_step=lambda conv: None, shape=(16,), **settings):
    def build():
        return (Net(flatten, after_step, shape),)

    view = torch.Tensor.view
    module, trainer = fit(build, {"channels_last": True} | settings)
    assert distance(module, fit(build)[0]) < 1e-5
    assert torch.Tensor.view is view
    return module.layouts, trainer.trainperf.ledger.switched_off


def zero_through_a_view(x):
    x.view(len(x), -1)[:, ::3] = 0
    return x.flatten(1)


def zero_through_a_reshape(x):
    x.reshape(len(x), -1)[:, ::3] = 0
    return x.flatten(1)


@pytest.mark.parametrize("flatten", [lambda x: x.view(len(x), -1), zero_through_a_view])
def test_a_view_of_an_activation_works(flatten):
    assert both(flatten) == ([True] * 8, {})


@pytest.mark.parametrize("flatten", [lambda x: torch.stack([row.view(-1) for row in x]), zero_through_a_reshape])
def test_what_cannot_work_in_the_layout_ends_it(flatten):
    layouts, switched_off = both(flatten)
    assert not any(layouts) and "channels_last" in switched_off


def test_a_stack_of_images_is_not_taken_for_a_video():
    assert both(shape=(16, 2)) == ([True] * 8, {})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "after_step",
    [
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
        lambda conv: conv.weight.data.view(-1)[::2].zero_(),
        lambda conv: conv.weight.detach().flatten()[::2].zero_(),
        lambda conv: conv.weight.data.add_(conv.weight.grad.view(4, -1).mean()),
        lambda conv: nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(conv.parameters()) / 2, conv.parameters()
        ),
    ],
)
def test_a_hook_may_flatten_the_weights(after_step, fused):
    assert both(after_step=after_step, fused_optimizer=fused) == ([True] * 8, {})


def test_optimize_keeps_no_model_alive_and_patches_torch_once():
    weight = weakref.ref(trainperf.optimize(nn.Conv2d(3, 4, 3), channels_last=True).weight)
    view = torch.Tensor.view
    trainperf.optimize(nn.Conv2d(3, 4, 3), channels_last=True)
    gc.collect()
    assert weight() is None and torch.Tensor.view is view
