"""`lazy_logits`: the loss, the gradients and whatever reads the logits stay the same."""

import contextlib
import copy
import functools
import io
import pickle

import pytest
import torch
from side_by_side import compare, train
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.measure.flops import FlopCounter
from trainperf.records.applied import Ledger
from trainperf.settings import Settings
from trainperf.techniques.lazy_logits import loss as losses

KEY, LAZY, CLASSES = "lazy_logits", {"lazy_logits": True}, 1000


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.bias, self.scale = nn.Parameter(torch.randn(CLASSES)), nn.Parameter(torch.tensor(0.7))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh())


def texts(labelled=0.3, count=8, length=12):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, CLASSES, (count, length), generator=generator)
    chosen = torch.rand(tokens.shape, generator=generator) < labelled
    chosen[:, 3] = True
    return list(zip(tokens, tokens.flip(1).where(chosen, -100), strict=True))


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


@contextlib.contextmanager
def lazy(model):
    run = Run(Adapter(next(model.parameters()).device), Ledger(Settings(**LAZY)))
    with run.undo:
        run.prepare_model(model)
        yield run


@pytest.fixture(params=["whole", "in chunks"])
def chunks(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(losses, "_CHUNK_ON_CPU", (0, 3))


WEIGHTS = torch.linspace(0.1, 2, CLASSES)
FOLLOWED = {
    "flat": lambda m, x, y: entropy(x, y),
    "shifted": lambda m, x, y: entropy(x.float()[..., :-1, :].contiguous(), y[:, 1:]),
    "transposed": lambda m, x, y: nn.CrossEntropyLoss()(x.transpose(1, 2), y),
    "permuted": lambda m, x, y: functional.cross_entropy(x.permute(1, 2, 0).contiguous().double(), y.T),
    "summed": lambda m, x, y: entropy(x, y, reduction="sum") / 7,
    "unreduced": lambda m, x, y: (functional.cross_entropy(x.mT, y, reduction="none") * torch.arange(12)).mean(),
    "weighted and smoothed": lambda m, x, y: entropy(x, y, weight=WEIGHTS, label_smoothing=0.1),
    "another ignored index": lambda m, x, y: entropy(x, y.clamp(min=0), ignore_index=0),
    "bias and scale": lambda m, x, y: entropy((x + m.bias) * m.scale / 2, y),
    "capped": lambda m, x, y: entropy(3 * torch.tanh(x / 3), y),
    "picked": lambda m, x, y: functional.cross_entropy(x[y >= 0], y[y >= 0]),
    "one position": lambda m, x, y: functional.cross_entropy(x[:, 3], y[:, 3]),
    "log_softmax": lambda m, x, y: functional.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()),
    "two losses": lambda m, x, y: entropy(x[:2], y[:2]) + 2 * entropy(x[1:], y[1:]),
    "accuracy": lambda m, x, y: (x.argmax(-1) == y).float().mean() + entropy(x, y),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_loss_is_followed(name, chunks):
    tried = compare(TinyLM(), lambda m, b: FOLLOWED[name](m, m(b[0]), b[1]), texts(), LAZY, 1e-5, epochs=1)
    assert not tried.ledger.no_effect and "have no label" in tried.ledger.waste[KEY]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def masked_in_place(model, logits, labels):
    before = logits * 2
    logits[..., :5] = -9
    return entropy(logits, labels) + entropy(before, labels)


def written_through_a_view(model, logits, labels):
    logits.view(-1)[::7].mul_(2)
    return entropy(logits.unsqueeze(0).squeeze_(0), labels)


def hooked(model, logits, labels):
    if logits.requires_grad:
        logits.register_hook(lambda gradient: 2 * gradient)
    return entropy(logits, labels)


ORDINARY = {
    "z-loss": lambda m, x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),
    "soft labels": lambda m, x, y: functional.cross_entropy(x.flatten(0, 1), WEIGHTS.softmax(0).expand(y.numel(), -1)),
    "part of the vocabulary": lambda m, x, y: functional.cross_entropy(x[..., :999].mT, y.clamp(max=998)),
    "a scale for each row": lambda m, x, y: entropy(x * torch.arange(12.0)[:, None], y),
    "reversed gradient": lambda m, x, y: entropy(Reversed.apply(x), y),
    "detached": lambda m, x, y: entropy(x.detach() + m.bias, y) + x.mean(),
    "scrambled": lambda m, x, y: entropy(x.mT.reshape(x.shape), y),
    "checkpointed": lambda m, x, y: checkpoint(entropy, x, y, use_reentrant=False),
    "in place": masked_in_place,
    "through a view": written_through_a_view,
    "hooked": hooked,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_any_other_use_gets_all_logits(name):
    tried = compare(TinyLM(), lambda m, b: ORDINARY[name](m, m(b[0]), b[1]), texts(), LAZY, 1e-5, epochs=2)
    assert "not only" in tried.ledger.no_effect[KEY] and not tried.ledger.switched_off and not tried.ledger.waste


def test_only_labelled_rows_are_computed():
    model, (tokens, labels) = TinyLM(), torch.utils.data.default_collate(texts())
    with lazy(model), FlopCounter() as counter:
        entropy(model(tokens), labels).backward()
    assert counter.total == 3 * 2 * 8 * CLASSES * (labels >= 0).sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_and_loss_scaling(dtype, chunks):
    def loss(model, batch):
        return entropy((model(batch[0]) + model.bias).float(), batch[1]) * 16

    autocast = functools.partial(torch.autocast, "cpu", dtype)
    tried = compare(TinyLM(), loss, texts(), LAZY, 2e-2, epochs=1, context=autocast, guarded=False)
    assert not tried.ledger.no_effect


def test_second_derivatives(chunks):
    def loss(model, batch):
        value = entropy(model(batch[0]) + model.bias, batch[1])
        if not value.requires_grad:
            return value
        gradients = torch.autograd.grad(value, [model.head.weight, model.head.bias, model.bias], create_graph=True)
        return value + sum(each.square().sum() for each in gradients)

    assert not compare(TinyLM(), loss, texts(), LAZY, 1e-5, epochs=1).ledger.no_effect


def retained(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def by_a_hook(loss, logits):
    logits.register_hook((seen := []).append)
    loss.backward()
    return torch.cat(seen)


@pytest.mark.parametrize("gradient_of", [retained, by_a_hook, lambda *args: torch.autograd.grad(*args)[0]])
@pytest.mark.parametrize("name", ["flat", "shifted", "bias and scale", "log_softmax", "unreduced"])
def test_their_gradient_may_be_asked_for_after_the_loss(gradient_of, name, chunks):
    (tokens, labels), found = torch.utils.data.default_collate(texts()), []
    for context in (contextlib.nullcontext, lazy):
        with context(model := TinyLM()):
            logits = model(tokens)
            found.append((gradient_of(FOLLOWED[name](model, logits, labels), logits), model.head.weight.grad))
    torch.testing.assert_close(*found)


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.tensor(logits.detach().cpu().numpy()),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: torch.stack([logits.data, logits.data])[1],
        lambda logits: torch.from_dlpack(logits.detach()),
        lambda logits: torch.tensor([float(f"{logits[0, 0, 0]:.9f}")]) * 0 + logits if repr(logits) else None,
        saved_and_loaded,
    ],
)
def test_logits_that_are_read_after_an_update_are_the_old_ones(read, mode):
    model, (tokens, labels) = TinyLM(), torch.utils.data.default_collate(texts())
    expected = (model(tokens) + model.bias).detach()
    with lazy(model), mode():
        entropy(logits := model(tokens) + model.bias, labels)
    for weight in model.parameters():
        weight.data.mul_(2)
    torch.testing.assert_close(read(logits).detach() + 0, expected)


def test_collected_logits_do_not_each_keep_a_copy_of_the_weight():
    model, (tokens, labels), kept = TinyLM(), torch.utils.data.default_collate(texts()), []
    with lazy(model), torch.no_grad():
        for _ in range(30):
            entropy(logits := model(tokens), labels)
            kept.append(logits[:, -1].clone())
    assert sum(type(each) is not torch.Tensor and each._projection.weight.numel() > 0 for each in kept) <= 5
    torch.testing.assert_close(torch.stack(kept), model(tokens)[:, -1].expand(30, -1, -1))


def test_a_copy_of_the_model_is_plain():
    model = TinyLM()
    with lazy(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        for each in copies:
            each.head.bias.data += 1
            torch.testing.assert_close(logits := each(torch.ones(4, 4).long()), model(torch.ones(4, 4).long()) + 1)
            assert type(logits) is torch.Tensor


def test_it_steps_aside_while_every_step_reads_the_logits():
    kinds = []

    def loss(model, batch):
        logits = model(batch[0])
        kinds.append(type(logits) is torch.Tensor)
        return entropy(logits, batch[1]) + logits.max().detach()

    tried = train(TinyLM(), loss, texts(0.7, count=64), LAZY, epochs=1, guarded=False)
    assert "reads all the logits" in tried.ledger.no_effect[KEY] and sum(kinds[:16]) >= 12


def test_full_labels_gain_only_from_chunks(chunks, request):
    ledger = compare(TinyLM(), lambda m, b: entropy(m(b[0]), b[1]), texts(1), LAZY, epochs=1).ledger
    assert (KEY in ledger.waste) == ("in chunks" in request.node.name) == (KEY not in ledger.no_effect)


def test_a_batch_without_labels_gives_what_torch_gives():
    model, tokens = TinyLM(), torch.ones(4, 4).long()
    with lazy(model):
        assert entropy(model(tokens), tokens * -100).isnan()
        assert entropy(model(tokens), tokens * -100, reduction="sum") == 0
        with pytest.raises(IndexError):
            entropy(model(tokens), tokens * CLASSES)


def test_a_penalty_on_the_gradient_of_the_logits():
    def loss(model, batch):
        value = entropy(logits := model(batch[0]), batch[1])
        return value + torch.autograd.grad(value, logits, retain_graph=True)[0].norm() if value.requires_grad else value

    assert not compare(TinyLM(), loss, texts(), LAZY, epochs=1).ledger.switched_off


def test_a_model_without_a_large_output_layer():
    with lazy(nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 10))) as run:
        assert "no output layer" in run.ledger.no_effect[KEY]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_on_a_gpu(dtype, monkeypatch):
    monkeypatch.setattr(losses, "_CHUNK_ON_GPU", (0, 3))
    options = {"context": functools.partial(torch.autocast, "cuda", dtype), "device": "cuda"}
    tried = compare(TinyLM(), lambda m, b: entropy(m(b[0].cuda()), b[1].cuda()), texts(), LAZY, 2e-2, **options)
    assert not tried.ledger.no_effect
