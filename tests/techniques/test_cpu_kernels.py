"""`matmul=onednn` and `convolution=winograd` give torch's own results, and leave to torch what they cannot do better."""

import contextlib
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from trainperf import Settings
from trainperf._utils import machine
from trainperf._utils.patch import undoing, wrap
from trainperf._utils.torch_internals import TORCH
from trainperf.core.adapter import Adapter
from trainperf.core.run import Run
from trainperf.records.applied import Ledger
from trainperf.techniques import attention, convolution, matmul, winograd

NHWC = torch.channels_last
WINOGRAD, ONEDNN = {"convolution": "winograd"}, {"matmul": "onednn"}


@pytest.fixture(autouse=True)
def one_thread_on_any_cpu(monkeypatch):
    monkeypatch.setattr(matmul, "INSTRUCTION_SETS", {torch.backends.cpu.get_cpu_capability()})
    monkeypatch.setattr(convolution, "DIRECT_WITH_AVX512", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def calls():
    """The first argument's shape, for each call of one of our kernels."""
    seen = []

    def spy(original, *args, **kwargs):
        seen.append(tuple(args[0].shape))
        return original(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for owner, name in (winograd, "convolve"), (winograd, "weight_gradient"), (matmul, "onednn_linear"):
            wrap(undo, owner, name)(spy)
        yield seen


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(convolution, "_winograd_cost", lambda *_: 0)
    monkeypatch.setattr(convolution, "_MIN_ELEMENTS", 1)
    monkeypatch.setattr(matmul, "_MIN_WORK", 0)


@contextlib.contextmanager
def applied(model, settings, device="cpu"):
    run = Run(Adapter(torch.device(device)), Ledger(Settings(**settings)))
    with run.undo:
        run.prepare_model(model)
        yield run


def results(function, model, inputs):
    torch.manual_seed(1)
    inputs = inputs.detach().requires_grad_()
    output = function(inputs)
    leaves = [inputs, *(weight for weight in model.parameters() if weight.requires_grad)]
    return output, *torch.autograd.grad(output, leaves, torch.randn(output.shape, dtype=output.dtype))


def assert_same(model, inputs, settings, function=None, tolerance=1e-5):
    expected = results(model if function is None else function, model, inputs)
    with applied(model, settings) as run:
        assert not run.ledger.no_effect
        found = results(model if function is None else function, model, inputs)
    for ours, right in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (right.shape, right.dtype)
        assert all(size == 1 or a == b for size, a, b in zip(ours.shape, ours.stride(), right.stride(), strict=True))
        assert (ours - right).norm() <= tolerance * right.norm()


def test_winograd_takes_any_size_filter_padding_and_layout(any_size, calls, monkeypatch):
    monkeypatch.setattr(winograd, "_TILES_FOR_EACH_THREAD", 8)  # so that there are several bands
    pick = random.Random(0)
    for kernel in [(3, 3)] * 12 + [(5, 5), (4, 4), (3, 1), (1, 5), (2, 3), (3,), (5,)] * 2:
        kind, padding = (nn.Conv1d, nn.Conv2d)[len(kernel) - 1], [pick.randrange(taps) for taps in kernel]
        layer = kind(32, 33, kernel, padding=padding, bias=pick.random() < 0.5)
        images = torch.randn(pick.randint(1, 5), 32, *(pick.randint(taps, 21) for taps in kernel))
        if len(kernel) == 2:
            layer.to(memory_format=pick.choice([NHWC, torch.contiguous_format]))
            images = pick.choice([images, images.contiguous(memory_format=NHWC), images.repeat(1, 2, 1, 1)[:, ::2]])
        calls.clear()
        assert_same(layer, images, WINOGRAD)
        assert len(calls) == 3


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 3}, {"dtype": torch.float64}], ids=str
)
def test_other_convolutions_are_left_to_torch(options, any_size, calls):
    model = nn.ModuleList([nn.Conv2d(64, 64, 3, **options), nn.Conv2d(32, 32, 3).requires_grad_(False)])
    assert_same(model, torch.randn(2, 64, 9, 9, dtype=model[0].weight.dtype), WINOGRAD, model[0], tolerance=0)
    assert not calls


def test_constructed_filters_keep_their_exact_zeros_and_integers(any_size, calls):
    layer, mask = nn.Conv2d(32, 32, 3), (torch.rand(1, 32, 12, 12) < 0.01).float()
    with applied(layer, WINOGRAD):
        counts = F.conv2d(mask, torch.ones(32, 32, 3, 3))
    assert torch.equal(counts, counts.round()) and not calls


def test_winograd_stays_in_fp32_in_a_backward_pass_under_autocast(any_size):
    layer, images = nn.Conv2d(32, 32, 3), torch.randn(2, 32, 9, 9)
    (expected,) = torch.autograd.grad(layer(images).square().sum(), layer.weight)
    with applied(layer, WINOGRAD):
        loss = layer(images).square().sum()
        with torch.autocast("cpu"):
            assert (torch.autograd.grad(loss, layer.weight)[0] - expected).norm() < 1e-5 * expected.norm()
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize("rows", [64, 100, 513])
@pytest.mark.parametrize("sides", [(64, 256), (256, 64)])
def test_onednn_takes_the_three_products_of_a_linear_layer(rows, sides, any_size, calls):
    assert_same(nn.Linear(*sides), torch.randn(rows, sides[0]), ONEDNN)
    assert len(calls) == 3


def test_other_products_are_left_to_mkl(any_size, calls):
    layer, a = nn.Linear(64, 64), torch.randn(64, 64)
    products = [
        lambda: torch.addmm(a[0], a, a, beta=0.5, alpha=2),
        lambda: torch.addmm(a, a, a),
        lambda: torch.mm(a, a, out=torch.empty(0)),
        lambda: a.double() @ a.double(),
        lambda: a.long() @ a.long(),
        lambda: a.cfloat().mul(1j).conj() @ a.cfloat(),
        lambda: a[:0] @ a,
        lambda: a[:, :0] @ a[:0],
        lambda: a @ a[:1].expand(64, 64),
        lambda: a.repeat(1, 2)[:, ::2] @ a,
        lambda: a.to_sparse() @ a,
    ]
    expected = [product() for product in products]
    with applied(layer, ONEDNN):
        assert all(torch.equal(product(), right) for product, right in zip(products, expected, strict=True))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ a.repeat(2, 1)
    assert not calls


def test_varying_lengths_come_to_few_shapes(monkeypatch, any_size):
    shapes, layer = set(), nn.Linear(64, 64, bias=False)
    monkeypatch.setattr(matmul, "onednn_linear", lambda a, *_: shapes.add(a.shape) or torch.empty(len(a), 64))
    with applied(layer, ONEDNN), torch.no_grad():
        for rows in range(512, 4096, 7):
            assert len(layer(torch.empty(rows, 64))) == rows
    assert len(shapes) <= 25


class Tagged(torch.Tensor):
    pass


MODELS = {
    "matmul": lambda: (nn.Linear(64, 256), torch.randn(70, 64), ONEDNN),
    "convolution": lambda: (nn.Conv2d(32, 32, 3, padding=1), torch.randn(2, 32, 8, 8), WINOGRAD),
}


@pytest.mark.parametrize("key", MODELS)
def test_they_work_wherever_the_operator_does(key, any_size, calls):
    model, inputs, settings = MODELS[key]()

    def penalty(x):
        return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]

    def mapped(x):
        return torch.func.vmap(model)(torch.stack([x, 2 * x]))

    def subclass(x):
        return model(x.as_subclass(Tagged)).as_subclass(torch.Tensor)

    for function in penalty, mapped, subclass, torch.compile(model, backend="eager"):
        calls.clear()
        assert_same(model, inputs, settings, function)
        assert calls
    with applied(model, settings), contextlib.ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
        with torch.inference_mode():
            inferred = model(inputs[1:])
        assert torch.equal(inferred, model(inputs[1:]))
        assert all(map(torch.equal, results(model, model, inputs), results(model, model, inputs)))
        assert model(inputs[:0]).numel() == 0
        with torch.autocast("cpu"):
            assert model(inputs).dtype == torch.bfloat16


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", MODELS)
def test_they_are_undone_and_can_be_nested(key, any_size, calls):
    model, inputs, settings = MODELS[key]()

    def is_in_force():
        calls.clear()
        model(inputs)
        return bool(calls)

    for _ in range(3):
        with applied(model, settings) as run:
            with run.using(Settings(**settings)):
                assert is_in_force()
            with run.guard._suspects[key].context():
                assert not is_in_force()
            assert is_in_force()
        assert not is_in_force()


@pytest.mark.parametrize(("key", "is_large"), list(itertools.product(MODELS, [False, True])))
def test_they_stay_only_if_the_first_step_gains(key, is_large, calls):
    model = nn.Linear(256, 256) if key == "matmul" else nn.Conv2d(64, 64, 3, padding=1).to(memory_format=NHWC)
    large = torch.randn(512, 256) if key == "matmul" else torch.randn(4, 64, 32, 32).contiguous(memory_format=NHWC)
    with applied(model, MODELS[key]()[2]) as run:
        model(large if is_large else large[:1, ..., :4, :4] if key == "convolution" else large[:8]).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        calls.clear()
        model(large)
        assert bool(calls) == (key in run.ledger.waste) == (key not in run.ledger.no_effect) == is_large


@pytest.mark.parametrize("checkpointing", ["full", "ops"] if TORCH >= (2, 8) else ["full"])
def test_they_work_together_with_checkpointing_and_channels_last(checkpointing, any_size, calls):
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.GELU()) for _ in range(2)]
    model, images = nn.Sequential(*blocks, nn.Flatten(2), nn.Linear(64, 256)), torch.randn(4, 32, 8, 8)
    expected = torch.cat([each.flatten() for each in results(model, model, images)[1:]])
    with applied(model, WINOGRAD | ONEDNN | {"checkpointing": checkpointing, "channels_last": True}):
        found = torch.cat([each.flatten() for each in results(model, model, images)[1:]])
    assert {len(shape) for shape in calls} == {2, 4} and (found - expected).norm() < 1e-5 * expected.norm()


def test_the_tables_of_ever_new_sizes_are_dropped(any_size, monkeypatch):
    monkeypatch.setattr(winograd, "_MAX_TABLE_BYTES", 2**18)
    with applied(layer := nn.Conv2d(32, 32, 3), WINOGRAD), torch.no_grad():
        for width in range(100, 130):
            layer(torch.randn(1, 32, 6, width))
    assert len(winograd._tables) < 10


@pytest.mark.parametrize(("instructions", "used"), [("AVX2", [128, 256]), ("AVX512", [256])])
def test_with_avx512_only_a_large_layer_gains_from_winograd(instructions, used, calls, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for width in (128, 256)).to(memory_format=NHWC)
    with applied(layers, WINOGRAD), torch.no_grad():
        layers[0](torch.randn(4, 128, 16, 16).contiguous(memory_format=NHWC))
        layers[1](torch.randn(4, 256, 64, 64).contiguous(memory_format=NHWC))
    assert [shape[1] for shape in calls] == used


def test_they_say_at_once_where_they_cannot_gain(monkeypatch):
    with applied(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(8, 8)), WINOGRAD | ONEDNN) as run:
        assert run.ledger.no_effect.keys() == {"matmul", "convolution"}
    monkeypatch.setattr(matmul, "INSTRUCTION_SETS", set())
    with applied(nn.Linear(256, 256), ONEDNN) as run:
        assert "AVX-512" in run.ledger.no_effect["matmul"]


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs torch 2.9")
@pytest.mark.parametrize("mask", ["none", "causal", "padding"])
@pytest.mark.parametrize(
    ("dtype", "length", "is_widened"),
    [(torch.bfloat16, 40, True), (torch.bfloat16, 256, False), (torch.float32, 40, False)],
)
def test_the_fp32_backward_pass_of_attention_is_closer_to_the_truth(dtype, length, is_widened, mask, monkeypatch):
    monkeypatch.setattr(machine, "cpu_flags", lambda: {"avx2"})
    *inputs, gradient = torch.randn(4, 2, length, 3, 16).to(dtype).transpose(2, 3)
    options = {"causal": {"is_causal": True}, "padding": {"attn_mask": torch.rand(2, 1, 1, length) < 0.8}}.get(mask, {})

    def gradients(dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
        output = F.scaled_dot_product_attention(*leaves, scale=0.3, **options)
        return torch.autograd.grad(output, leaves, gradient.to(dtype))

    truth, own = torch.stack(gradients(torch.float64)), gradients(dtype)
    with undoing(attention.fp32_backward_on_cpu()), undoing(attention.fp32_backward_on_cpu()):
        ours = gradients(dtype)
    assert [(each.dtype, each.stride()) for each in ours] == [(each.dtype, each.stride()) for each in own]
    own, ours = torch.stack(own), torch.stack(ours)
    assert (ours - truth).norm() < (own - truth).norm() if is_widened else torch.equal(ours, own)
    assert torch.equal(torch.stack(gradients(dtype)), own)
