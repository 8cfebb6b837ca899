"""On modules of many shapes, each setting keeps parity with plain Lightning or is refused with its cause."""

import functools

import projects
import pytest
import torch
from helpers import distance, fit, trial, weights

from trainperf import Unsupported

pytestmark = pytest.mark.slow

NAMES = ["cnn", "convnext", "hugging_face", "recurrent", "gan", "stream", "late", "summed", "class_weights", "buckets"]
SETTINGS = {
    "default": ({}, 0),
    "bf16": ({"precision": "bf16"}, 0.05),
    "channels_last": ({"channels_last": True}, 1e-5),
    "checkpointing": ({"checkpointing": "full"}, 1e-6),
    "micro_batch_size": ({"micro_batch_size": 2}, 1e-5),
    "fused_optimizer": ({"fused_optimizer": True, "attention": "math", "threads": 1, "allocator": "pooled"}, 1e-5),
    "workers": ({"workers": 2, "prefetch": 3}, 0),
    "dali": ({"loader": "dali"}, 0),
    "cache": ({"cache": "ram", "transforms": "fused"}, 0),
}
REFUSED = {
    ("gan", "micro_batch_size"): "automatic optimization",
    ("buckets", "micro_batch_size"): "made by its list",
    ("stream", "workers"): "IterableDataset",
    **{(name, "dali"): "cannot take over" for name in NAMES},
    ("stream", "cache"): "read by index",
}


@functools.cache
def plain(name):
    return fit(getattr(projects, name))[0].state_dict()


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize("name", NAMES)
def test_parity_or_a_reason(name, case):
    settings, tolerance = SETTINGS[case]
    if reason := REFUSED.get((name, case)):
        with pytest.raises(Unsupported, match=reason):
            fit(getattr(projects, name), settings)
        return
    try:
        module, trainer = fit(getattr(projects, name), settings)
    except Unsupported as error:
        assert (name, case) == ("recurrent", "bf16") and "LSTM" in str(error)  # on some CPUs
        return
    assert distance(module, dict(plain(name))) <= tolerance
    trainer.save_checkpoint("saved.ckpt")
    fresh = getattr(projects, name)()[0]
    fresh.configure_model()
    fresh.load_state_dict(torch.load("saved.ckpt", weights_only=True)["state_dict"], strict=True)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        pytest.param(name, strategy, marks=pytest.mark.exhaustive if (i + j) % 2 else pytest.mark.slow)
        for i, name in enumerate(NAMES)
        for j, strategy in enumerate(["ddp", "fsdp"])
    ],
)
def test_two_ranks(name, strategy, work):
    function = "summed_module" if name == "summed" else name
    result = work(trial(function, {"devices": 2, "strategy": strategy}, max_epochs=2, check=True))
    if reason := {"stream": "IterableDataset", "gan": "automatic optimization" * (strategy == "fsdp")}.get(name):
        assert result.status == "unsupported" and reason in result.reason
    else:
        assert distance(weights(result), dict(plain(name))) <= 1e-5
        assert result.metrics["check/gradient_error"] < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["hugging_face", "recurrent", "gan", "late"])
def test_compiled(name):
    settings = {"compile": "default"} | ({} if name == "gan" else {"micro_batch_size": 4})
    assert distance(fit(getattr(projects, name), settings)[0], dict(plain(name))) <= 1e-4


@pytest.mark.exhaustive
def test_distilgpt2():
    build = functools.partial(projects.hugging_face, pretrained=True)
    settings = {"checkpointing": "full", "micro_batch_size": 2, "fused_optimizer": True}
    module, trainer = fit(build, settings, max_epochs=1)
    assert not trainer.no_effect
    assert distance(module, fit(build, max_epochs=1)[0]) <= 1e-5


def test_samples_are_counted_when_time_comes_first():
    _, trainer = fit(projects.recurrent, {})
    assert trainer.trainperf.monitor.samples == 2 * 21
