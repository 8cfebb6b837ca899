import time
from collections import namedtuple

import numpy as np
import projects
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import trainperf
from trainperf.measure.batches import count_samples, count_tokens
from trainperf.measure.flops import FlopCounter
from trainperf.measure.trace import covered

x, y = torch.zeros(5, 3), torch.zeros(5)


@pytest.mark.parametrize(
    "batch",
    [
        x,
        (x, y),
        {"scale": torch.tensor(1.0), "inputs": {"a": x}, "names": ["n"] * 5},
        projects.Sequences(x, y),
        namedtuple("Pair", "x y")(np.zeros((5, 2)), y),
        nn.utils.rnn.pack_sequence([torch.zeros(n) for n in (9, 4, 3, 2, 1)]),
    ],
)
def test_samples_are_counted(batch):
    assert count_samples(batch) == 5


def test_padding_is_not_counted_as_tokens():
    assert count_tokens(projects.pad_tokens([torch.ones(3).long(), torch.ones(7).long()])) == 10


def test_the_meter_counts_steady_steps_and_splits_off_the_wait():
    def loader():
        for _ in range(6):
            time.sleep(0.01)
            yield x, y

    meter, start = trainperf.Meter(), time.perf_counter()
    assert "speed/samples_per_s" not in meter.metrics
    for _ in range(2):
        for _batch in meter.watch(loader()):
            time.sleep(0.005)
        time.sleep(0.2)
    found, inside = meter.metrics, time.perf_counter() - start - 0.4
    assert found["speed/samples_per_s"] == pytest.approx(5000 / found["speed/step_ms"])
    assert 9 * found["speed/step_ms"] / 1000 + found["speed/warmup_s"] <= inside
    assert found["speed/data_wait"] * found["speed/step_ms"] >= 10
    assert (1 - found["speed/data_wait"]) * found["speed/step_ms"] >= 5


@pytest.mark.gpu
def test_the_meter_times_the_device_and_not_the_queue():
    a, meter = torch.randn(8192, 8192, device="cuda"), trainperf.Meter(warmup=0)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in meter.watch([x] * 20):
        a @ a
    torch.cuda.synchronize()
    assert 20 * meter.metrics["speed/step_ms"] / 1000 > 0.5 * (time.perf_counter() - start)


def attention(query):
    return functional.scaled_dot_product_attention(query, query, query)


@pytest.mark.parametrize(
    ("layer", "shape", "forward"),
    [
        (nn.Linear(6, 4), (5, 6), 2 * 5 * 6 * 4),
        (nn.Conv2d(4, 6, 3, stride=2), (2, 4, 9, 9), 2 * 2 * (4 * 4) * 6 * (4 * 3 * 3)),
        (nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5), 2 * 2 * (3 * 3) * 4 * (3 * 3)),
        (attention, (2, 3, 7, 8), 2 * 2 * (2 * 3) * (7 * 7) * 8),
        (lambda steps, lstm=nn.LSTM(3, 8): lstm(steps)[0], (11, 2, 3), 2 * 11 * 2 * 4 * 8 * (3 + 8)),  # noqa: B008
    ],
)
def test_flops_match_counts_by_hand(layer, shape, forward):
    with FlopCounter() as counter:
        output = layer(torch.randn(shape, requires_grad=True))
        assert counter.total == forward
        output.sum().backward()
    assert counter.total == 3 * forward


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))))
def test_the_union_of_spans(pairs):
    spans = [(start, start + length) for start, length in pairs]
    assert covered(spans) == len({tick for start, end in spans for tick in range(start, end)})
