"""`cache_frozen`: every step stays the same, and the frozen layers run only for new samples."""

import copy
import functools
import gc
import queue
import random

import numpy as np
import pytest
import torch
from side_by_side import compare, train
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from trainperf._utils.snapshot import Snapshot
from trainperf.techniques.cache_frozen import chains, store
from trainperf.techniques.cache_frozen.samples import device_hash

KEY, CACHED = "cache_frozen", {"cache_frozen": True}
scale = []  # a global that has the name of an attribute, and changes in every step
ROWS = queue.SimpleQueue()  # that a frozen layer has computed. Neither a replay nor the cache looks into a queue
GAIN = [1.0]


@pytest.fixture(autouse=True)
def small_models_count(monkeypatch):
    monkeypatch.setattr(chains, "FLOPS_FOR_A_BYTE", 1)
    GAIN[0] = 1.0
    rows_computed()


def rows_computed():
    return sum(ROWS.get() for _ in range(ROWS.qsize()))


class CountedLayer(nn.Linear):
    scale = 1.0

    def forward(self, x):
        ROWS.put(len(x))
        return super().forward(x).tanh() * self.scale * GAIN[0]


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def probe(*middle, frozen=True):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(8, 32), *middle, CountedLayer(32, 32)).requires_grad_(not frozen)
    return nn.ModuleDict({"backbone": backbone, "head": nn.Linear(32, 3)})


def entropy(model, batch):
    scale.append(0)
    return functional.cross_entropy(model.head(model.backbone(batch[0])), batch[1])


def points(count=24):
    generator = torch.Generator().manual_seed(0)
    return list(zip(torch.randn(count, 8, generator=generator), torch.arange(count) % 3, strict=True))


def is_cached(model, loss=entropy, data=None, **options):
    """Whether further epochs leave the frozen layers all but idle. The trainings are compared too."""
    data = data or points()
    ledger = compare(model, loss, data, CACHED, **options).ledger
    counts = []
    for epochs in (1, 3):
        rows_computed()
        train(model, loss, data, CACHED, **options | {"epochs": epochs, "guarded": False})
        counts.append(rows_computed())
    assert not ledger.no_effect and "frozen layers" in ledger.waste[KEY]
    return counts[1] - counts[0] < len(data) / 2


def under_no_grad(model, batch):
    with torch.no_grad():
        features = model.backbone(batch[0])
    return functional.cross_entropy(model.head(features), batch[1])


def in_inference_mode(model, batch):
    with torch.inference_mode():
        features = model.backbone(batch[0])
    return functional.cross_entropy(model.head(features.clone()), batch[1])


def detached(model, batch):
    return functional.cross_entropy(model.head(model.backbone(batch[0])[:, :].detach()), batch[1])


def changes_its_features(model, batch):
    return functional.cross_entropy(model.head(model.backbone(batch[0]).mul_(2).unsqueeze_(0)[0]), batch[1])


def test_a_frozen_backbone_runs_once_for_each_sample():
    assert is_cached(probe(nn.BatchNorm1d(32).eval(), nn.Dropout().eval()))
    assert is_cached(probe(), changes_its_features)
    assert is_cached(probe(), data=points(25))
    model = probe()
    model.head = nn.Sequential(nn.BatchNorm1d(32, affine=False), model.head)
    assert is_cached(model)


def test_a_backbone_that_is_frozen_only_by_its_use():
    assert is_cached(probe(frozen=False), under_no_grad)
    assert is_cached(probe(frozen=False), in_inference_mode)
    assert is_cached(probe(frozen=False), detached, weights=lambda model: model.head.parameters())


def test_layers_outside_the_optimizer_still_get_their_gradients():
    tried = compare(probe(frozen=False), entropy, points(), CACHED, weights=lambda model: model.head.parameters())
    assert tried.model.backbone[0].weight.grad is not None and KEY in tried.ledger.no_effect


def test_of_the_lower_layers_only_the_last_output_is_kept(monkeypatch):
    kept, put = set(), store.Store.put
    monkeypatch.setattr(store.Store, "put", lambda *args: (kept.add(args[3].shape[1:]), put(*args)))
    model = probe(nn.ReLU(inplace=True), nn.Linear(32, 40), CountedLayer(40, 48), nn.ReLU(True), nn.Linear(48, 32))
    model.backbone[-2].requires_grad_()
    assert not is_cached(model)  # the last counted layer follows the one that trains
    model.backbone[-1] = nn.Identity()
    assert is_cached(model) and kept == {(48,)}


def test_a_layer_that_works_in_place_still_changes_its_input():
    def loss(model, batch):
        model.relu(features := model.backbone(batch[0]))
        other = model.backbone(-batch[0]) + 0 if batch[1][0] else 0
        return functional.cross_entropy(model.head(features + other), batch[1])

    (model := probe())["relu"] = nn.ReLU(inplace=True)
    compare(model, loss, points(), CACHED)


def noisy(x):
    return x + random.random()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (nn.BatchNorm1d(32), "BatchNorm in training mode"),
        (nn.Dropout(), "random numbers"),
        (Through(noisy), "random numbers"),
        (Through(lambda x: x - x.mean(0)), "another batch"),
        (Through(lambda x: x + torch.arange(len(x))[:, None]), "another batch"),
        (nn.BatchNorm1d(32, track_running_stats=False).eval(), "another batch"),
    ],
)
def test_it_steps_aside(middle, reason):
    random.seed(0)
    before_step = lambda _, step: random.seed(step)  # noqa: E731
    ledger = compare(probe(middle), entropy, points(), CACHED, before_step=before_step).ledger
    assert reason in ledger.no_effect[KEY] and not ledger.waste


def at(step, change):
    return lambda model, now: change(model) if now == step else None


def hook(model):
    model.backbone[0].register_forward_hook(lambda _, args, output: output * 2)


def average(model, _):
    for weight in model.backbone.parameters():
        weight.data.mul_(0.99)


@pytest.mark.parametrize(
    "change",
    [
        at(8, lambda model: model.requires_grad_()),
        at(8, lambda model: model.backbone[-1].requires_grad_()),
        at(8, lambda model: model.backbone.train()),
        at(8, lambda model: model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()})),
        at(8, lambda model: model.backbone[-1].weight.data[5, 7].add_(1)),
        at(8, lambda model: setattr(model.backbone[0].weight, "data", torch.ones(32, 8))),
        at(8, lambda model: model.backbone[1].running_mean.data.add_(1)),
        at(8, lambda model: setattr(model.backbone[-1], "scale", 3.0)),
        at(8, lambda model: GAIN.__setitem__(0, 2.0)),
        at(8, lambda model: model.backbone.append(nn.Tanh())),
        at(8, hook),
        average,
        lambda model, step: setattr(model.backbone[-1], "scale", 1 + step / 10),
    ],
)
def test_a_change_is_noticed_in_the_very_next_step(change):
    def before_step(model, step):
        GAIN[0] = GAIN[0] if step else 1.0
        change(model, step)

    tried = compare(probe(nn.BatchNorm1d(32).eval()), entropy, points(), CACHED, before_step=before_step)
    assert not tried.ledger.switched_off


def swap_rows(model):
    weight = model.backbone[-1].weight.data
    weight[[3, 4]] = weight[[4, 3]]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.backbone[-1].weight.data[5, 7].add_(1),
        lambda model: model.backbone[-1].weight.detach().numpy()[5].fill(1),
        lambda model: model.alias[5, 7].add_(1),
        lambda model: model.backbone[1].running_mean.data[7].add_(1),
        swap_rows,
    ],
)
def test_a_small_write_to_a_large_model_is_noticed_in_the_very_next_step(change, monkeypatch):
    def before_step(model, step):
        if not step:
            model.alias = model.backbone[-1].weight.data if "alias" in change.__code__.co_names else None
        at(8, change)(model, step)

    monkeypatch.setattr(chains, "_LEAST_CHECKED_BYTES", 1)
    model = probe(nn.BatchNorm1d(32).eval(), *(nn.Linear(32, 32) for _ in range(3)))
    assert not compare(model, entropy, points(), CACHED, before_step=before_step).ledger.switched_off


def test_a_change_in_a_closure_or_an_array_is_noticed():
    shift, array = 0, np.zeros(1, np.float32)

    def before_step(_, step):
        nonlocal shift
        shift, array[0] = int(step >= 8), step >= 14

    model = probe(Through(lambda x: x + shift + torch.from_numpy(array)))
    assert not compare(model, entropy, points(), CACHED, before_step=before_step).ledger.no_effect


def test_each_precision_has_its_own_outputs():
    def loss(model, batch):
        with torch.autocast("cpu", enabled=bool(batch[1][0] % 2)):
            features = model.backbone(batch[0])
        return functional.cross_entropy(model.head(features.float()), batch[1]) * features.element_size()

    compare(probe(), loss, points(), CACHED, 1e-2, epochs=5)


def test_what_no_look_can_see_is_found_by_a_later_check():
    hidden = queue.SimpleQueue()
    model = probe(Through(lambda x: x + hidden.qsize()))
    tried = train(model, entropy, points(), CACHED, epochs=6, before_step=at(8, lambda _: hidden.put(0)))
    assert "another output for the same input" in tried.ledger.switched_off[KEY]


def test_an_input_that_needs_a_gradient():
    def loss(model, batch):
        return entropy(model, (batch[0] * model.head.bias.sum(), batch[1]))

    assert KEY in compare(probe(), loss, points(), CACHED).ledger.no_effect


def test_outputs_that_are_read_much_later():
    def collecting(model, batch):
        if torch.is_grad_enabled():
            model.kept.append(features := model.backbone[0](inputs := batch[0].clone()))
            inputs.zero_()
            return functional.cross_entropy(model.head(model.backbone[1](features)), batch[1])
        return entropy(model, batch)

    model = probe()
    model.kept = []
    plain, tried = (train(model, collecting, points(), each).model for each in ({}, CACHED))
    torch.testing.assert_close(torch.cat(tried.kept), torch.cat(plain.kept))


def test_under_augmentation_only_validation_is_kept(monkeypatch):
    monkeypatch.setattr(store, "_WINDOW", 16)

    def augmenting(model, batch):
        return entropy(model, (batch[0] + torch.randn(4, 8) * model.training, batch[1]))

    ledger = compare(probe(), augmenting, points(), CACHED).ledger
    assert "do not repeat" in ledger.notes[0] and not ledger.waste


def test_outputs_that_would_not_fit_are_not_kept_at_all():
    tried = compare(probe(), entropy, points(400), CACHED, epochs=1, budget=200_000, batch_size=50)
    assert "the outputs for the training set need" in tried.ledger.switched_off[KEY] and not tried.ledger.waste


def test_a_model_that_trains_throughout():
    assert "no frozen first layers" in compare(probe(frozen=False), entropy, points(), CACHED).ledger.no_effect[KEY]


class TextEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.counted = nn.Embedding(50, 16), CountedLayer(16, 32)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, tokens, padding_mask):
        return self.counted(self.attention(self.embedding(tokens), src_key_padding_mask=padding_mask))


def text_probe():
    torch.manual_seed(0)
    texts = [(torch.randint(1, 50, (length,)), length % 3) for length in range(2, 26)]
    return nn.ModuleDict({"backbone": TextEncoder().requires_grad_(False), "head": nn.Linear(32, 3)}), texts


def padded(samples):
    return pad_sequence([text for text, _ in samples], batch_first=True), torch.tensor([each[1] for each in samples])


def pooled(model, batch, is_masked=True):
    hidden = model.backbone(batch[0], batch[0] == 0)
    hidden = hidden * (batch[0] != 0)[..., None] if is_masked else hidden
    return functional.cross_entropy(model.head(hidden.sum(1)), batch[1])


def test_a_text_is_found_however_far_it_is_padded(monkeypatch):
    monkeypatch.setattr("trainperf.techniques.cache_frozen.samples._TOKENS_FOR_A_CALL", 20)
    model, texts = text_probe()
    assert is_cached(model, pooled, texts, collate=padded)


def test_a_text_that_is_padded_on_the_left():
    def left_padded(samples):
        tokens, labels = padded([(text.flip(0), label) for text, label in samples])
        return tokens.flip(1), labels

    model, texts = text_probe()
    assert not compare(model, pooled, texts, CACHED, collate=left_padded).ledger.switched_off


def test_a_step_that_reads_the_padding_gets_it():
    model, texts = text_probe()
    compare(model, functools.partial(pooled, is_masked=False), texts, CACHED, collate=padded)


def test_a_step_that_begins_to_read_the_padding_ends_the_cache():
    def loss(model, batch):
        return pooled(model, batch, is_masked=not model.has_begun)

    model, texts = text_probe()
    options = {"collate": padded, "before_step": lambda model, step: setattr(model, "has_begun", step > 6)}
    assert "has begun to read" in train(model, loss, texts, CACHED, epochs=6, **options).ledger.switched_off[KEY]


def test_a_copy_of_the_model_is_plain():
    def before_step(model, step):
        teacher = copy.deepcopy(model)
        teacher.backbone[0].bias.data += 1
        assert not torch.equal(teacher.backbone(x := torch.ones(2, 8)), model.backbone(x))

    compare(probe(), entropy, points(), CACHED, epochs=1, before_step=before_step)


def test_the_hash_for_gpus_tells_rows_apart_by_one_bit():
    rows = torch.zeros(5, 3, 7)
    rows[1, 0, 0], rows[2, 0, 1], rows[3, 2, 6] = -0.0, -0.0, 1e-45
    sums = [tuple(each) for each in device_hash(rows, 5).tolist()]
    assert len(set(sums)) == 4 and sums[0] == sums[4] and sums[2] == tuple(device_hash(rows[2:3], 1)[0].tolist())


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch):
    monkeypatch.setattr("trainperf.techniques.cache_frozen.samples._LARGE_BYTES", 0)
    model, texts = text_probe()
    assert is_cached(probe(), lambda m, b: entropy(m, [each.cuda() for each in b]), device="cuda")
    assert is_cached(model, lambda m, b: pooled(m, [each.cuda() for each in b]), texts, collate=padded, device="cuda")


def test_the_guards_snapshots_do_not_wait_for_the_garbage_collector():
    """While one holds a weight's memory, that weight is read in full in every step."""
    gc.collect()
    gc.disable()
    try:
        train(probe(), entropy, points(), CACHED | {"fused_optimizer": True})
        assert not [each for each in gc.get_objects() if issubclass(type(each), Snapshot)]
    finally:
        gc.enable()
