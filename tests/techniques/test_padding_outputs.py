"""What the project does with the outputs under `trim_padding`: the results are right, whether or not it reads padding."""

import copy
import gc
import io
import weakref

import pytest
import torch
from padding_helpers import WIDTH, cheap_calls, compare, hugging_face, start, texts  # noqa: F401
from torch import nn
from torch.nn import functional as F

from trainperf.errors import TrainperfError
from trainperf.techniques.trim_padding import deferred
from trainperf.techniques.trim_padding.lazy import LazyPadding


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def tags(mask):
    return (torch.arange(mask.shape[1]) % 3).expand_as(mask).masked_fill(mask == 0, -100)


def last(mask):
    return mask.sum(1) - 1


def hooked(h, m):
    h.register_hook(lambda gradient: gradient * torch.arange(m.shape[1])[:, None])
    return h[:, 1]


def written_through_a_view(h, m):
    before, view = h * 2, h[..., :3]
    view += 1
    return (h + before)[:, 0]


def first_tokens_written(h, m):
    h[:, 0].mul_(3)
    return h[:, :2]


def written_after_the_first_tokens_were_taken(h, m):
    first = h[:, 0]
    h *= 3
    return first


def factor_written_later(h, m):
    scaled = h + (shift := torch.ones(WIDTH))
    shift.mul_(5)
    return scaled.square()


WEIGHT = torch.arange(3 * WIDTH).sin().view(3, WIDTH)
# Each takes the hidden states and the mask.
SKIP_THE_PADDING = {
    "first": lambda h, m: h[:, 0, :],
    "last": lambda h, m: h[torch.arange(len(h)), last(m)],
    "gathered": lambda h, m: h.gather(1, last(m).view(-1, 1, 1).expand(-1, 1, WIDTH)),
    "mean": lambda h, m: (h * m.unsqueeze(-1).expand(h.size()).float()).sum(1) / m.sum(1, keepdim=True),
    "mean, mask first": lambda h, m: (m[..., None].type_as(h).expand_as(h) * h).sum(1),
    "mean by einsum": lambda h, m: torch.einsum("blh,bl->bh", h, m.float()),
    "mean by bmm": lambda h, m: torch.bmm(m[:, None].float(), h),
    "max": lambda h, m: h.masked_fill(m[..., None] == 0, -1e4).amax(1),
    "where": lambda h, m: torch.where(m[..., None] == 1, h, 0) + h.where(m[..., None] == 1, 1),
    "attention pooling": lambda h, m: (
        F.linear(h.tanh(), WEIGHT[:1]).masked_fill(m[..., None] == 0, -1e9).softmax(1) * h
    ).sum(1),
    "additive pooling": lambda h, m: ((h @ WEIGHT[0] + (m - 1) * 1e9).softmax(1).unsqueeze(-1) * h).sum(1),
    "selected": lambda h, m: h.view(-1, WIDTH)[m.view(-1) == 1] + h[m.bool()],
    "each row": lambda h, m: torch.stack([row[: last(m)[i] + 1].mean(0) for i, row in enumerate(h)]),
    "tags": lambda h, m: F.cross_entropy(F.linear(F.layer_norm(h, [WIDTH]), WEIGHT).view(-1, 3), tags(m).view(-1)),
    "tags, transposed": lambda h, m: nn.CrossEntropyLoss(label_smoothing=0.1)(h.permute(0, 2, 1), tags(m)),
    "tags, shifted": lambda h, m: F.nll_loss(
        h.log_softmax(-1)[..., :-1, :].contiguous().flatten(0, 1), tags(m)[:, 1:].flatten()
    ),
    "tags, masked later": lambda h, m: F.cross_entropy(h.flatten(0, 1), m.flatten(), reduction="none").view_as(m) * m,
    "log-probabilities": lambda h, m: h.log_softmax(-1).gather(2, m[..., None]).squeeze(2) * m,
    "regression": lambda h, m: F.mse_loss(h[..., 0], m.float(), reduction="none") * m,
    "accuracy": lambda h, m: (
        h[:, 0] * ((h.argmax(-1) == tags(m)) & m.bool()).sum() * (h.max(dim=-1).indices > 3)[m == 1].sum()
    ),
    "halves": lambda h, m: F.normalize(torch.cat(h.chunk(2, -1)[::-1], dim=-1), dim=-1)[:, :2],
    "layers": lambda h, m: torch.stack([h, h.exp()]).mean(0)[:, 0],
    "hook": hooked,
}
READ_THE_PADDING = {
    "mean": lambda h, m: h.mean(1),
    "mean of all": lambda h, m: (h * m[..., None]).sum() + h.square().mean(),
    "max": lambda h, m: h.max(1)[0],
    "last column": lambda h, m: h[:, -1].flip(0),
    "wrong mask": lambda h, m: h * m.roll(1, 0)[..., None],
    "wrong side": lambda h, m: torch.where(m[..., None] == 1, 0, h) + h.masked_fill(m[..., None] == 1, 0),
    "soft mask": lambda h, m: (h[..., 0] + (m - 1) * 5.0).softmax(1),
    "every label": lambda h, m: F.cross_entropy(h.flatten(0, 1), m.flatten()),
    "normalized along the tokens": lambda h, m: F.normalize(h)[:, 0] + F.layer_norm(h, h.shape[1:])[:, 0],
    "convolution": lambda h, m: F.avg_pool1d(h.mT, 3, 1, 1).mT * m[..., None],
    "mixed tokens": lambda h, m: h.mT @ torch.ones(h.shape[1], 2),
    "by a metric": lambda h, m: h[:, 0] * float(h.detach().argmax(-1).numpy().mean()),
    "a factor that is zero for now": lambda h, m: (h * (h[:, :1] - h[:, :1].detach())).sum(1),
    "function": lambda h, m: Reverse.apply(h),
    "in place": written_through_a_view,
    "first tokens written": first_tokens_written,
    "written after the first tokens were taken": written_after_the_first_tokens_were_taken,
    "an operand written later": factor_written_later,
    "assigned": lambda h, m: h.__setitem__(m == 0, 0.5) or h,
    "saved": lambda h, m: (
        h[:, 0] * copy.deepcopy(h.detach()).sum() * (torch.save(h.detach(), io.BytesIO()) or len(repr(h)) > 0)
    ),
}


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    return hugging_face(num_hidden_layers=1)


def loss_by(head):
    def loss(model, batch, step):
        result = head(step)(model(**batch).last_hidden_state, batch["attention_mask"])
        return (result * torch.arange(1, result.numel() + 1).view(result.shape).cos()).sum()

    return loss


@pytest.mark.parametrize("name", SKIP_THE_PADDING)
def test_a_head_that_skips_the_padding_never_makes_it_computed(encoder, name):
    outcome = compare(encoder, loss_by(lambda step: SKIP_THE_PADDING[name]))
    assert not outcome.reason and outcome.error < 1e-4 and outcome.trimmed == [1, 2]


@pytest.mark.parametrize("name", READ_THE_PADDING)
def test_a_head_that_begins_to_read_the_padding_gets_it_from_that_step_on(encoder, name):
    outcome = compare(
        encoder, loss_by(lambda step: READ_THE_PADDING[name] if step else SKIP_THE_PADDING["first"]), steps=5
    )
    assert outcome.error < 1e-4 and outcome.trimmed == [1]
    assert "read by" in outcome.reason and len(outcome.ledger.notes) == 1


def test_one_read_does_not_end_the_trimming(encoder):
    outcome = compare(
        encoder, loss_by(lambda step: (READ_THE_PADDING if step == 1 else SKIP_THE_PADDING)["mean"]), steps=4
    )
    assert outcome.error < 1e-4 and outcome.trimmed == [1, 3] and not outcome.reason and not outcome.ledger.notes


def test_an_output_that_the_next_step_reads_has_the_weights_of_its_own_step(encoder):
    memory = {}

    def loss(model, batch, step):
        hidden = model(**batch).last_hidden_state
        before, memory[model] = memory.get(model), hidden.detach()
        return hidden[:, 0, 0].sum() * (1 if before is None else before[..., 0].sum())

    outcome = compare(encoder, loss, steps=6, rate=1)
    assert outcome.error < 1e-4 and "read by" in outcome.reason


def each_weight(write):
    @torch.no_grad()
    def change(model, batch):
        for weight in model.parameters():
            write(weight)

    return change


CHANGES = {
    "optimizer": lambda model, batch: torch.optim.SGD(model.parameters(), 0.1).step(),
    "fused optimizer": lambda model, batch: torch.optim.SGD(model.parameters(), 0.1, fused=True).step(),
    "in place": each_weight(lambda weight: weight.mul_(2)),
    "through data": each_weight(lambda weight: weight.data.mul_(2)),
    "new data": each_weight(lambda weight: setattr(weight, "data", weight * 2)),
    "loaded": lambda model, batch: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}),
    "an attribute": lambda model, batch: setattr(model.embeddings.LayerNorm, "eps", 1.0),
    "the batch": lambda model, batch: batch["input_ids"].fill_(7),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_first_read_after_a_change_gives_the_old_values(encoder, name):
    model, batch = copy.deepcopy(encoder), texts()
    right = F.linear(encoder(**batch)[0], encoder.pooler.dense.weight)
    with start(model).undo:
        model(**batch)
        hidden = F.linear(model(**batch)[0], model.pooler.dense.weight)
        hidden[:, 0, 0].sum().backward()
        CHANGES[name](model, batch)
        changed = copy.deepcopy(model.state_dict())
        assert hidden.value.packed
        torch.testing.assert_close(torch.tensor(hidden.tolist()), right)
    torch.testing.assert_close(model.state_dict(), changed)


def test_a_first_read_after_a_write_that_nothing_announces_is_refused(encoder):
    model, batch = copy.deepcopy(encoder), texts()
    with start(model).undo, torch.no_grad():
        model(**batch)
        hidden = model(**batch)[0]
        torch._foreach_mul_(list(model.parameters()), 2)
        with pytest.raises(TrainperfError, match="overwritten"):
            hidden.tolist()


def test_no_weight_is_copied_for_an_output_that_is_gone(encoder):
    model, batch = copy.deepcopy(encoder), texts()
    with start(model).undo:
        for _ in range(2):
            model(**batch)[0][:, 0].sum().backward()
        assert not deferred._waiting


def test_evaluation_gives_the_same_values_everywhere_also_when_they_are_collected(encoder):
    model, batches = copy.deepcopy(encoder).eval(), [texts() for _ in range(12)]
    with torch.inference_mode():
        right = torch.cat([model(**batch)[0].relu() for batch in batches])
        with start(model).undo:
            found = [model(**batch)[0].relu() for batch in batches]
    assert [type(each) for each in (found[0], found[-1])] == [LazyPadding, torch.Tensor]
    torch.testing.assert_close(torch.cat(found), right)


def test_nothing_is_left_for_the_garbage_collector():
    model, held = hugging_face("gpt2", "CausalLM", dropout=True), []
    with start(model).undo:
        gc.disable()
        try:
            for _ in range(3):
                output = model(**(batch := texts()), labels=tags(batch["attention_mask"]))
                output.loss.backward()
                held += map(weakref.ref, (output.logits.value, output.logits.value.packed.rows))
                del output
            assert not any(each() is not None for each in held)
        finally:
            gc.enable()
