import csv
import io
import json
import re
from pathlib import Path

import pytest
from helpers import PROJECTS, browser, stored_runs, trial
from rich.console import Console

import trainperf
from trainperf import Settings
from trainperf.analysis.differences import workload
from trainperf.cli.main import main
from trainperf.config.compose import Composer
from trainperf.records.trial import Options, Result
from trainperf.report.charts import charts
from trainperf.report.comparison import as_csv, as_markdown
from trainperf.report.sweep import print_sweep
from trainperf.supervisor.session import Session
from trainperf.tracking.store import resolve_uri
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import TrialFolder
from trainperf.tracking.view import VIEW_TAG, qualities_in

NASTY = "=cmd|'/c' \"x\" <img src=x onerror=document.title='run'> $\\frac$ [red]"


def result(speed, accuracy=0.9, seed=0, memory=100, torch="2", status="ok", config=None, **settings):
    chosen = Settings(**settings).as_dict()
    return Result(
        status=status,
        label="a run",
        config={"recipe": "convnet", "seed": seed} | (config or {}) | chosen,
        applied=chosen,
        metrics={"speed/samples_per_s": speed, "memory/peak_mb": memory, "val/accuracy": accuracy},
        metric="val/accuracy",
        goal="max",
        curve=[[100, 100 / speed, 0.5], [200, 200 / speed, accuracy]],
        hardware="a machine",
        versions={"torch": torch},
    )


def seeds(speed, accuracy=0.9, **more):
    return [
        result(speed * (1 + 0.01 * seed), accuracy + 0.01 * seed + seed % 2 / 1e4, seed, **more) for seed in range(3)
    ]


def store(results, experiment="trainperf"):
    """Through the same code as real trials."""
    tracker = Tracker(resolve_uri(None))
    for run in results:
        tags = {"trainperf.task": "train", "hardware": run.hardware, "version.torch": run.versions["torch"]}
        asked = {"label": run.label, "config": run.config}
        trial_folder = TrialFolder.create(
            Path("trainperf-runs").resolve(), store=tracker.name, experiment=experiment, asked=asked, tags=tags
        )
        trial_folder.finish(run, [])
        tracker.deliver(trial_folder)
        trial_folder.release(delivered=True)


@pytest.mark.slow
def test_runs_are_grouped_over_seeds_and_one_is_recommended():
    runs = (
        seeds(300, 0.7, precision="fp16")
        + seeds(100)
        + seeds(150, channels_last=True)
        + seeds(90, memory=120, threads=1)
    )
    store([*runs, result(1, status="crashed", threads=1)])
    found = trainperf.compare()
    assert [(row.label, row.verdict, row.runs, row.pareto) for row in found.rows] == [
        ("defaults", "baseline", 3, False),
        ("precision=fp16", "faster", 3, True),
        ("channels_last=true", "faster", 3, True),
        ("threads=1", "slower", 3, False),
    ]
    assert found.overrides == ["channels_last=true"] and "kept to within 1%" in found.recommendation
    fp16, layout, threads = found.rows[1:]
    assert layout.speedup_low < 1.5 == pytest.approx(layout.speedup) and layout.speedup_high > 1.5
    # Pairing by seed takes the seeds' own spread out of the interval.
    assert (fp16.quality_low, fp16.quality_high) == pytest.approx((-0.2, -0.2))
    assert "1 of 4 runs left out as crashed" in threads.notes[0]
    assert trainperf.compare(target=0.8).rows[2].time_to_target_s == pytest.approx(200 / 151.5, rel=0.01)
    assert fp16.time_to_target_s is None
    client, _ = stored_runs()
    assert "comparison.html" in {artifact.path for artifact in client.list_artifacts(found.rows[0].run_ids[0])}
    by_id = trainperf.compare(layout.run_ids[0], threads.run_ids[0])
    assert by_id.rows[0].run_ids == layout.run_ids[:1]
    assert (by_id.rows[1].verdict, by_id.rows[1].speedup_low) == ("inconclusive", None)
    assert by_id.recommendation.startswith("Keep the baseline")


def test_what_is_not_comparable_is_said_and_never_recommended():
    found = trainperf.compare(
        seeds(100), seeds(200, torch="3", workers=1), seeds(300, config={"data.size": 8}, workers=2)
    )
    assert "torch 3 against 2" in found.rows[1].notes[0] and "data.size 8 against unset" in found.rows[2].notes[0]
    assert not found.overrides


def version(runs, **kinds):
    for run in runs:
        run.inputs = {kind: {"a.py" if kind == "code" else "a.csv": content} for kind, content in kinds.items()}
    return runs


@pytest.mark.parametrize("kind", ["code", "data", "hidden"])
def test_a_setting_gets_no_credit_for_another_change(kind):
    found = trainperf.compare(version(seeds(100), **{kind: "1"}), version(seeds(515, threads=1), **{kind: "2"}))
    assert (found.rows[1].speedup, found.rows[1].changed, found.overrides) == (None, [kind], [])
    assert "differs" in found.rows[1].notes[0] and not re.search(r"\d\.\d\dx", as_markdown(found))
    pooled = trainperf.compare(version(seeds(100), **{kind: "1"}), version(seeds(515), **{kind: "2"}))
    assert [(row.label, row.runs) for row in pooled.rows] == [("defaults", 3), (f"{kind}_version=2", 3)]


def test_an_edit_alone_has_its_ratio_and_can_fail_a_gate():
    found = trainperf.compare(version(seeds(100), code="1"), version(seeds(50), code="2"), fail_if_slower="5%")
    assert found.rows[1].speedup == pytest.approx(0.5) and "50.0% slower" in found.failures[0]


def test_a_sweep_that_was_repeated_after_an_edit_is_judged_as_it_is_now():
    before = version(seeds(100) + seeds(200, threads=1), code="1")
    found = trainperf.compare(before, version(seeds(100) + seeds(150, workers=1), code="2"))
    assert (found.rows[0].label, found.overrides) == ("code_version=2", ["workers=1"])


def test_another_workload_has_no_ratio_in_a_table():
    found = trainperf.compare(seeds(100), seeds(300, config={"data.size": 8}))
    assert not re.search(r"\d\.\d\dx", as_markdown(found)) and "other work" in as_markdown(found)
    assert [row["speedup"] for row in csv.DictReader(io.StringIO(as_csv(found)))] == ["1.0", ""]


def test_a_sweep_over_seeds_ends_with_verdicts_under_the_names_that_were_swept():
    runs = seeds(100) + seeds(150, channels_last=True, fused_optimizer=True)
    for run, preset in zip(runs, ["baseline"] * 3 + ["fast"] * 3, strict=True):
        run.label = f"seed={run.config['seed']} preset={preset}"
    print_sweep(Console(file=(out := io.StringIO()), width=120), runs, [])
    assert re.search(r"2 +preset=fast † +3 +151 +1\.50x \(1\.4\d-1\.5\d\) +faster", out.getvalue())


def test_a_sweep_has_no_ratio_across_an_edit():
    runs = [*version([result(100)], code="1"), *version([result(515, threads=1)], code="2")]
    print_sweep(Console(file=(out := io.StringIO()), width=120), runs, [])
    assert not re.search(r"\d\.\d\dx", out.getvalue()) and "train different things" in out.getvalue()


def test_long_names_can_be_told_apart_in_the_charts():
    shared = {"precision": "bf16", "channels_last": True, "fused_optimizer": True, "allocator": "pooled"}
    shared |= {"cache": "disk", "transforms": "fused", "checkpointing": "selective", "cudnn_benchmark": True}
    found = trainperf.compare(seeds(100), *(seeds(150, **shared, threads=count) for count in (1, 2)))
    chart = charts(found)["Speedup over the baseline"]
    assert "threads=1" in chart and "threads=2" in chart


def test_a_recipes_newer_keys_at_their_defaults_are_the_workload_of_a_run_from_0_1():
    def now(*words):
        return result(100, config=Composer(None, None).sweep(list(words), False)[0].trial.config())

    keys = {"recipe.model": None, "recipe.width": 32, "recipe.lr": 0.003, "recipe.weight_decay": 0.05}
    older = result(100, config=keys | {"data": "digits", "data.size": 16})
    assert workload(older) == workload(now())
    assert all(
        workload(older) != workload(now(word)) for word in ("recipe.ema=0.9", "data.batch_size=8", "optimizer=sgd")
    )


def test_recipes_that_share_an_experiment_have_their_own_names_and_quality_columns():
    others = [result(100, config={"recipe": "segmentation", "data": "masks", "recipe.lr": lr}) for lr in (1, 2)]
    for other in others:
        other.metric = "val/miou"
    store([result(100), *others])
    client, runs = stored_runs()
    assert {run.info.run_name for run in runs} == {"a run", "segmentation a run", "recipe.lr=2 segmentation a run"}
    assert qualities_in(client.get_experiment_by_name("trainperf").tags[VIEW_TAG]) == ["val/accuracy", "val/miou"]


def test_an_unset_key_that_an_older_run_lacks_is_the_same_workload():
    assert [row.runs for row in trainperf.compare(seeds(100), seeds(100, config={"data.layout": None})).rows] == [6]


def test_percentages_near_one_are_on_one_scale():
    above, below = result(100, 0.012), result(200, 0.9, threads=1)
    above.logs_percent = True
    rows = trainperf.compare(above, below).rows
    assert [row.quality for row in rows] == pytest.approx([0.012, 0.009]) and rows[1].quality_diff < 0
    assert below.quality == 0.9  # the caller's own is left alone
    version([above], code="1"), version([below], code="2")
    assert trainperf.compare(above, below).rows[1].quality == 0.9


@pytest.mark.slow
def test_a_session_puts_its_trials_on_one_scale_in_the_store_too():
    Path("train.py").write_text(
        f"import runpy\nmlp = runpy.run_path({str(PROJECTS)!r})['mlp']\n"
        "def build(percent):\n"
        "    module, *data = mlp()\n"
        "    type(module).validation_step = lambda self, *_: self.log('val_acc', percent)\n"
        "    return module, *data\n"
    )
    with Session(Options()) as session:
        for percent in (0.9, 1.2, 0.8):
            session.run(trial(f"{Path.cwd()}/train.py:build", args={"percent": percent}, save="none"), "a run")
    expected = pytest.approx([0.009, 0.012, 0.008])
    assert [run.quality for run in session.results] == expected
    assert [row.quality for row in trainperf.compare().rows] == expected


def test_a_setting_without_effect_cannot_win():
    lucky = seeds(150, precision="tf32")
    for run in lucky:
        run.applied, run.no_effect = Settings().as_dict(), {"precision": "no GPU"}
    found = trainperf.compare(seeds(100), lucky)
    assert found.rows[1].verdict == "inconclusive" and not found.overrides


@pytest.mark.parametrize(
    ("after", "failed"),
    [
        ({"speed": 97}, None),
        ({"speed": 90}, "10.0% slower"),
        ({"memory": 110}, "10.0% larger"),
        ({"accuracy": 0.8}, "worse"),
    ],
)
def test_the_gate(after, failed, capsys):
    # Each configuration is set against its own earlier self.
    before = seeds(100) + seeds(50, checkpointing="full")
    later = seeds(**{"speed": 100} | after, torch="3") + seeds(50, checkpointing="full", torch="3")
    for name, runs in (("before", before), ("after", later)):
        Path(f"{name}.json").write_text(json.dumps({"schema": 1, "trials": [run.to_json() for run in runs]}))
    words = "compare before.json after.json --fail-if-slower 5% --fail-if-larger 5% --fail-if-worse 2% --json out.json"
    assert main(words.split()) == bool(failed)
    failures = json.loads(Path("out.json").read_text())["failures"]
    assert len(failures) == bool(failed) and all(failed in failure for failure in failures)
    assert max(len(line) for line in capsys.readouterr().out.splitlines() if "Report" not in line) <= 100


def test_a_gate_with_nothing_to_judge_does_not_pass():
    with pytest.raises(trainperf.ConfigError, match="A gate needs"):
        trainperf.compare(seeds(100), fail_if_slower="5%")


def test_names_stay_text(capsys):
    from playwright.sync_api import sync_playwright

    runs = seeds(100, config={"recipe.args.name": "plain"}) + seeds(200, config={"recipe.args.name": NASTY})
    store(runs, experiment=NASTY)
    lone = seeds(100)
    for run in lone:
        run.label = NASTY
    store(lone, experiment="lone")

    assert main(["compare", "lone", "--format", "csv"]) == 0
    assert next(csv.DictReader(io.StringIO(capsys.readouterr().out)))["label"] == f"'{NASTY}"
    assert main(["compare", NASTY, "--format", "markdown", "--report", "r.html"]) == 0
    lines = capsys.readouterr().out.splitlines()[:4]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1 and "\\<img" in lines[3]
    assert main(["compare", "lone"]) == 0 and "[red]" in capsys.readouterr().out
    with sync_playwright() as playwright:
        page = browser(playwright).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("r.html").resolve().as_uri())
        assert NASTY in page.inner_text("table") and page.locator("img").count() == 0
        assert page.locator("svg").count() == 3 and len(requests) == 1
        assert page.inner_text("h1").startswith("Keep the baseline")
