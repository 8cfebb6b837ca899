"""Fine-tuning an image classifier, held to loops that are written out by hand."""

import copy
import functools
import math
from pathlib import Path
from urllib.error import URLError

import lightning
import pytest
import timm
import torch
import torchvision
from helpers import QUIET, distance
from small_recipes import photos, published
from torch.nn import functional

import trainperf
from trainperf import ConfigError
from trainperf.recipes import images, zoo
from trainperf.recipes.classifier import Classifier

CPU = QUIET | {"accelerator": "cpu", "num_sanity_val_steps": 0, "limit_val_batches": 0}
STEPS = 20


def batches_of(data):
    loader = data.train_dataloader()
    return [batch for _ in range(math.ceil(STEPS / len(loader))) for batch in loader][:STEPS]


def by_hand(network, batches, lr, smoothing=0.0, mixup=0.0, ema=0.0):
    """AdamW with two steps of warm-up and a cosine decay. Returns the averaged weights."""
    matrices, others = ([p for p in network.parameters() if (p.dim() > 1) == wide] for wide in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 0.05}, {"params": others, "weight_decay": 0}])
    average = copy.deepcopy(network.state_dict())
    for step, (inputs, labels) in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = lr * ((step + 1) / 2 if step < 2 else 0.5 * (1 + math.cos(math.pi * (step - 2) / 18)))
        if mixup:
            share, targets = torch.distributions.Beta(mixup, mixup).sample(), functional.one_hot(labels, 2)
            inputs, labels = (share * part + (1 - share) * part.roll(1, 0) for part in (inputs, targets))
        optimizer.zero_grad()
        functional.cross_entropy(network(inputs), labels, label_smoothing=smoothing).backward()
        optimizer.step()
        decay = min(ema, (step + 1) / (step + 10))
        for key, value in network.state_dict().items():
            average[key] = decay * average[key] + (1 - decay) * value if value.is_floating_point() else value
    return average


@pytest.mark.parametrize("micro", ["null", 1])
def test_smoothing_mixup_and_ema_match_a_plain_loop(micro, tmp_path):
    words = "recipe.width=4", "recipe.label_smoothing=0.1", "recipe.mixup=0.4", "recipe.ema=0.5"
    recipe = trainperf.load_recipe(
        "vit", *photos(tmp_path), *words, "recipe.heads=2", "recipe.depth=1", f"micro_batch_size={micro}"
    )
    module, network, batches = recipe.module, copy.deepcopy(recipe.module.model), batches_of(recipe.datamodule)
    torch.manual_seed(1)
    recipe.trainer(**CPU, max_steps=STEPS).fit(module, recipe.datamodule)
    torch.manual_seed(1)
    average = by_hand(network, batches, 1e-3, smoothing=0.1, mixup=0.4, ema=0.5)
    assert distance(module.model, network) < 1e-5 and distance(module.ema, average) < 1e-5
    assert torch.equal(module.eval()(batches[0][0]), module.ema(batches[0][0]))


def test_the_average_moves_once_for_each_optimizer_step():
    module = Classifier(torch.nn.Linear(2, 2), ema=0.05, scheduler={"_target_": "torch.optim.lr_scheduler.ConstantLR"})
    before = module.model.weight.detach().clone()
    data = torch.utils.data.DataLoader([(torch.ones(2), 0)] * 3)
    lightning.Trainer(**CPU, max_steps=1, accumulate_grad_batches=3).fit(module, data)
    assert torch.allclose(module.ema.weight, 0.05 * before + 0.95 * module.model.weight, atol=1e-7)


def test_a_frozen_backbone_keeps_its_weights_and_gets_the_input_that_it_expects(tmp_path):
    model = published(tmp_path, mean=(0.5,) * 3, std=(0.25,) * 3)
    recipe = trainperf.load_recipe("image_classifier", model, "recipe.freeze_backbone=true")
    module, trainer = recipe.module, recipe.trainer(**CPU | {"limit_val_batches": 1}, max_steps=4, val_check_interval=2)
    head = module.model.fc.weight.detach().clone()
    trainer.fit(module, recipe.datamodule)
    original = timm.create_model(f"local-dir:{tmp_path}/test_resnet", pretrained=True, num_classes=10).eval()
    original.fc = module.model.fc
    assert distance(module.model, original) == 0 and not torch.equal(head, module.model.fc.weight)

    trainer.save_checkpoint("last.ckpt")
    (tmp_path / "test_resnet/model.safetensors").unlink()
    reloaded, pixels = Classifier.load_from_checkpoint("last.ckpt").eval(), torch.rand(2, 3, 16, 16)
    expected = original((pixels - 0.5) / 0.25).softmax(1)
    assert torch.allclose(reloaded.predict_step((pixels - 0.305) / 0.376), expected, atol=1e-6)


def test_torchvisions_weights_get_a_new_last_layer(monkeypatch):
    source = torchvision.models.squeezenet1_1()
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    Path("hub/checkpoints").mkdir(parents=True)
    name = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]

    def offline(*_, **__):
        raise URLError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(ConfigError, match="=timm/resnet18"):
        zoo.named_model("squeezenet1_1", 3, 32, pretrained=True)
    torch.save(source.state_dict(), f"hub/checkpoints/{name}")
    model = zoo.named_model("squeezenet1_1", 3, 32, pretrained=True)
    assert distance(model.features, source.features) == 0 and zoo.last_layer(model).out_channels == 3


def test_torchs_own_schedulers_and_a_partial_optimizer():
    optimizer = functools.partial(torch.optim.SGD, momentum=0.5)
    scheduler = functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 10))
    module, trainer = (
        Classifier(network, optimizer=optimizer, scheduler=scheduler),
        lightning.Trainer(**CPU, max_steps=5),
    )
    trainer.fit(module, images.digits(8))
    trainer.save_checkpoint("last.ckpt")
    assert module.lr_schedulers().total_steps == 5
    saved = torch.load("last.ckpt", weights_only=True)["hyper_parameters"]
    assert saved["optimizer"] == {"_target_": "torch.optim.sgd.SGD", "momentum": 0.5}


@pytest.mark.slow
def test_published_weights_match_a_plain_loop(tmp_path):
    recipe = trainperf.load_recipe("image_classifier", *photos(tmp_path))
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    network.fc.load_state_dict(recipe.module.model.fc.state_dict())
    by_hand(network, batches_of(recipe.datamodule), 1e-3)
    recipe.trainer(**CPU, max_steps=STEPS).fit(recipe.module, recipe.datamodule)
    assert distance(recipe.module.model, network) < 1e-5


@pytest.mark.exhaustive
def test_published_weights_learn_more_than_random_ones():
    def accuracy(pretrained):
        words = f"recipe.pretrained={pretrained}", "recipe.freeze_backbone=true", "recipe.lr=0.02", "data.size=64"
        recipe = trainperf.load_recipe("image_classifier", *words)
        trainer = recipe.trainer(**CPU | {"limit_val_batches": 1.0}, max_epochs=2)
        trainer.fit(recipe.module, recipe.datamodule)
        return trainer.callback_metrics["val/accuracy"]

    assert accuracy(True) > max(0.85, accuracy(False) + 0.1)
