import copy

import projects
import pytest
import timm
import torch
import torchvision
from torch import nn

import trainperf
from trainperf.techniques.blocks import find_blocks


@pytest.mark.parametrize(
    ("make", "kind", "count"),
    [
        (torchvision.models.resnet18, "BasicBlock", 8),
        (lambda: timm.create_model("convnext_atto"), "ConvNeXtBlock", 12),
        (lambda: timm.create_model("vit_tiny_patch16_224"), "Block", 12),
        (lambda: projects.hugging_face()[0], "GPT2Block", 2),
        (lambda: projects.transformer()[0], "TransformerEncoderLayer", 2),
    ],
)
def test_repeated_blocks_are_found(make, kind, count):
    kinds = [type(block).__name__ for block in find_blocks(make())]
    assert [name for name in kinds if name != "Sequential"] == [kind] * count  # ConvNeXt's downsampling layers


def test_blocks_can_be_named():
    model = torchvision.models.resnet18()
    assert find_blocks(model, ["layer1.*"]) == list(model.layer1)
    assert len(find_blocks(model, ["BasicBlock"])) == 8
    with pytest.raises(trainperf.ConfigError, match="Did you mean BasicBlock"):
        find_blocks(model, ["BasikBlock"])


def test_a_copy_of_a_checkpointed_model_uses_its_own_weights():
    model = trainperf.optimize(projects.cnn()[0].model, checkpointing="full", channels_last=True)
    twin = copy.deepcopy(model)
    twin(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in twin.parameters())


def test_checkpointing_replays_stateful_and_in_place_blocks():
    def block():
        return nn.Sequential(nn.ReLU(inplace=True), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))

    plain = nn.Sequential(nn.Linear(4, 4), block(), block())
    model, x = trainperf.optimize(copy.deepcopy(plain), checkpointing="full"), torch.randn(3, 4)
    for side in (plain, model):
        side(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_fusing_after_a_change_of_layout_keeps_the_state_right():
    plain = nn.Conv2d(3, 4, 3)
    fused, x = copy.deepcopy(plain), torch.randn(2, 3, 5, 5)
    for model in (plain, fused):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(4):
            if step == 2 and model is fused:
                trainperf.optimize(model, optimizer, channels_last=True, fused_optimizer=True)
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(fused.weight, plain.weight)


def test_optimize_says_what_it_cannot_do():
    with pytest.warns(UserWarning, match="no 2-D or 3-D convolutions"):
        trainperf.optimize(nn.Linear(2, 2), channels_last=True)
    with pytest.raises(trainperf.ConfigError, match=r"Use trainperf\.Trainer"):
        trainperf.optimize(nn.Linear(2, 2), precision="bf16")
