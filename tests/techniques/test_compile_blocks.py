"""`compile=blocks` makes few graphs. The backend runs them as they are, since generating kernels is slow."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import distance, fit

import trainperf
from trainperf.recipes.gpt import GPT
from trainperf.techniques.blocks import find_blocks
from trainperf.techniques.compile_blocks import compile_blocks
from trainperf.worker.selftest.projects import sentences

SMALL = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 10, "num_attention_heads": 2}


@pytest.fixture
def graphs(monkeypatch):
    made, compile_ = [], torch.compile

    def backend(graph, inputs):
        made.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=backend))
    torch.compiler.reset()
    strict = "fail_on_recompile_limit_hit" if torch.__version__ >= "2.7" else "fail_on_cache_limit_hit"
    with torch._dynamo.config.patch({strict: True, "suppress_errors": False}):
        yield made
    torch.compiler.reset()


def llama(use_cache):
    return transformers.LlamaModel(transformers.LlamaConfig(**SMALL, intermediate_size=16, use_cache=use_cache))


def words(length):
    return torch.randint(30, (3, length))


def pictures(_):
    return torch.randn(2, 3, 32, 32)


@pytest.mark.parametrize(
    ("make", "inputs", "first", "last"),
    [
        (lambda: GPT(16, 10, 2), words, 1, 2),
        (lambda: llama(use_cache=True), words, 1, 2),
        pytest.param(lambda: llama(use_cache=False), words, 1, 2, marks=pytest.mark.exhaustive),
        (lambda: timm.models.VisionTransformer(32, embed_dim=12, drop_path_rate=0.1), pictures, 2, 2),
        pytest.param(torchvision.models.resnet18, pictures, 7, 7, marks=pytest.mark.exhaustive),
    ],
    ids=["gpt", "key-value cache", "no cache", "stochastic depth", "several widths"],
)
def test_blocks_share_their_graphs_whatever_the_length(graphs, make, inputs, first, last):
    plain, counts = make(), []
    ours, limit = copy.deepcopy(plain), torch._dynamo.config.cache_size_limit
    undo = compile_blocks(find_blocks(ours))
    for length in range(4, 40, 3):
        batch, outputs = inputs(length), []
        for model in (plain, ours):
            torch.manual_seed(0)
            outputs.append(output if torch.is_tensor(output := model(batch)) else output[0])
        torch.testing.assert_close(*outputs)
        counts.append(len(graphs))
    undo()
    assert (counts[0], counts[1], counts[-1]) == (first, last, last)
    assert torch._dynamo.config.cache_size_limit == limit


def test_with_trimmed_padding(graphs):
    module, trainer = fit(sentences, {"compile": "blocks", "trim_padding": True})
    assert not trainer.no_effect and len(graphs) == 2  # one is for validation
    assert distance(fit(sentences)[0], module) < 1e-5


def test_a_model_without_blocks_says_so():
    with pytest.warns(UserWarning, match="compile has no effect: the model has no repeated blocks"):
        trainperf.optimize(torch.nn.Linear(2, 2), compile="blocks")
