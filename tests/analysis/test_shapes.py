"""A workload is told by what ran, and no format gives a speedup between two workloads."""

import csv
import io
import json
import random

import pytest
import torch
from helpers import trial
from rich.console import Console
from torch import nn

from trainperf import Settings
from trainperf.analysis.grouping import compare_runs
from trainperf.analysis.shapes import shape_difference
from trainperf.measure.shapes import ShapeRecorder
from trainperf.records.applied import Applied
from trainperf.records.trial import Options, Recipe, Result, Trial
from trainperf.report.comparison import as_csv, as_markdown, print_comparison, write_comparison
from trainperf.report.sweep import print_sweep


def images(rng, size, side=32):
    return [torch.empty(size, 3, side, side), torch.empty(size)]


def sentences(rng, size, longest=128):
    """Padded to the longest in the batch."""
    return {"input_ids": torch.empty(size, max(rng.randint(longest // 4, longest) for _ in range(size)))}


def time_first(rng, size):
    return [sentences(rng, size)["input_ids"].T]


def graphs(rng, size):
    nodes = sum(rng.randint(5, 50) for _ in range(size))
    return [torch.empty(nodes, 7), torch.empty(2, 3 * nodes), torch.empty(size + 1)]


def boxes(rng, size):
    return [{"boxes": torch.empty(rng.randint(1, 9), 4)} for _ in range(size)]


def result(batch=images, width=64, speed=100, seed=0, given=None, own_batch=8, steps=32, **arguments):
    given, rng, recorder = given or {}, random.Random(seed), ShapeRecorder()
    size = given.get("batch_size", own_batch)
    share = size // given.get("devices", 1)
    for step in range(steps):
        recorder.record_batch(batch(rng, share // 2 if step % 10 == 9 else share, **arguments))  # a short last batch
    recorder.record_model(nn.Linear(8, width))
    asked = Trial(recipe=Recipe.for_command(["python", "t.py"]), settings=Settings(**given), options=Options(seed=seed))
    return Result(
        status="ok",
        label="a run",
        config=asked.config(),
        given=list(given),
        applied=Applied.from_stored({"batch_size": size, "micro_batch_size": share} | given).as_dict(),
        metrics={"speed/samples_per_s": speed * (1 + seed / 100), "memory/peak_mb": 1},
        shapes=recorder.shapes(),
    )


@pytest.mark.parametrize("batch", [images, sentences, time_first, graphs, boxes])
@pytest.mark.parametrize("given", [{}, {"batch_size": 64}, {"batch_size": 2}, {"devices": 2}, {"micro_batch_size": 2}])
def test_settings_and_seeds_leave_the_workload_the_same(batch, given):
    for seed in range(6):
        for steps in (1, 3, 32):
            before, after = result(batch, seed=9, steps=steps), result(batch, seed=seed, given=given, steps=steps)
            assert shape_difference(before, after) is None, (seed, steps)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ({}, {"width": 63}, "567 parameters against 576"),
        ({}, {"side": 16}, "[8,3,16,16]"),
        ({}, {"side": 16, "given": {"batch_size": 32}}, "[32,3,16,16]"),
        ({}, {"own_batch": 64}, "batches of 64 against 8"),
        ({"batch": sentences}, {"batch": sentences, "longest": 32}, "batches of shape"),
    ],
)
def test_another_model_or_input_is_another_workload(before, after, said):
    assert said in shape_difference(result(**before), result(**after))


def test_a_seed_may_change_a_vocabulary_a_little():
    assert shape_difference(result(width=100), result(width=101, seed=1)) is None
    assert shape_difference(result(width=100), result(width=50, seed=1))


def test_lazy_layers_and_layouts():
    def shapes(model):
        recorder = ShapeRecorder()
        recorder.record_batch(batch := torch.ones(1, 3, 4, 4))
        model[0](batch)
        recorder.record_model(model)
        return recorder.shapes()

    lazy = nn.Sequential(nn.LazyConv2d(2, 3), nn.LazyLinear(1))  # the second is never called
    assert shapes(lazy) == shapes(nn.Sequential(nn.Conv2d(3, 2, 3)).to(memory_format=torch.channels_last))


def runs(**arguments):
    return [result(seed=seed, **arguments) for seed in range(3)]


def test_no_format_gives_a_speedup_for_a_smaller_model(tmp_path):
    results = runs() + runs(width=8, speed=700, given={"allocator": "pooled"})
    comparison = compare_runs([("", results)])
    for row in (comparison.to_json()["rows"][1], list(csv.DictReader(io.StringIO(as_csv(comparison))))[1]):
        assert not any(row[key] for key in ("speedup", "speedup_low", "speedup_high"))
        assert row["verdict"] == "inconclusive" and str(row["other_workload"]) == "True"
    assert not comparison.overrides and "different workload" in comparison.recommendation
    out = Console(file=io.StringIO(), width=200)
    print_comparison(out, comparison), print_sweep(out, results, [])
    write_comparison(page := tmp_path / "report.html", comparison)
    for text in (out.file.getvalue(), as_markdown(comparison), page.read_text(), json.dumps(comparison.to_json())):
        assert "7.00x" not in text and "72 parameters against 576" in text


def test_runs_of_one_command_with_other_shapes_are_not_pooled():
    rows = compare_runs([("", runs() + runs(width=8))]).rows
    assert [(row.runs, row.other_workload) for row in rows] == [(3, False), (3, True)]


def test_a_gate_is_not_passed_by_a_smaller_model():
    sources = [("before", runs()), ("after", runs(width=8, speed=700))]
    assert "another workload" in compare_runs(sources, limits={"slower": 0.05}).failures[0]


def test_older_runs_without_shapes_still_compare():
    older = runs()
    for run in older:
        run.shapes = None
    rows = compare_runs([("", older + runs() + runs(speed=200, given={"allocator": "pooled"}))]).rows
    assert [(row.runs, row.verdict) for row in rows] == [(6, "baseline"), (3, "faster")]


@pytest.mark.slow
def test_real_trials_record_shapes_that_settings_do_not_change(work):
    def run(settings=None, **args):
        asked = trial("mlp", settings, args, max_epochs=2)
        outcome = work(asked)
        assert outcome.shapes, outcome.reason
        outcome.config, outcome.given = asked.config(), list(asked.settings.given())
        return outcome

    plain = run()
    for settings in (
        {"batch_size": 4, "micro_batch_size": 2},
        {"devices": 2, "accelerator": "cpu", "strategy": "fsdp"},
    ):
        assert shape_difference(plain, run(settings)) is None
    assert "parameters" in shape_difference(plain, run(width=8))
