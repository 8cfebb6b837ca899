"""The main job, through the real command."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import alive, browser, command, custom, exhaustive, files_and_examples, start, stored_runs, until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    subprocess.run(
        "git init -q . && git -c user.name=a -c user.email=a@example.com commit -qm a --allow-empty",
        shell=True,
        cwd=folder,
        check=True,
    )
    return folder, *command("run", "-m", "preset=baseline,fast", "loader=torch,dali", "max_epochs=3", cwd=folder)


@pytest.mark.slow
def test_the_table_and_the_json(sweep):
    _, status, text, content = sweep
    assert status == 0 and content["schema"] == 1
    assert [trial["status"] for trial in content["trials"]] == ["ok"] * 4
    assert all(trial["metrics"]["val/accuracy"] >= 0.95 for trial in content["trials"])
    last = content["trials"][-1]
    assert last["settings"]["precision"] == "auto" and last["applied"]["precision"] != "auto"
    assert last["applied"]["loader"] == "dali" and last["metrics"]["val/samples"] == 360
    assert re.search(r"#\s+preset\s+loader\s+samples/s.*peak MB.*accuracy", text)
    assert max(map(len, text.splitlines())) <= 100 and "Warning" not in text and "INFO" not in text


@pytest.mark.slow
def test_mlflow_holds_one_flat_run_for_each_trial(sweep):
    folder, _, _, content = sweep
    client, runs = stored_runs(folder)
    assert [run.info.run_id for run in runs] == [trial["run_id"] for trial in content["trials"]]
    run, trial = runs[-1], content["trials"][-1]
    assert (run.info.run_name, run.info.status) == ("preset=fast loader=dali", "FINISHED")
    assert {key: run.data.metrics[key] for key in trial["metrics"]} == trial["metrics"]
    assert run.data.params["precision"] == "auto" and run.data.params["applied.loader"] == "dali"
    assert {"hardware", "version.torch", "mlflow.source.git.commit"} <= set(run.data.tags)
    assert "mlflow.parentRunId" not in run.data.tags
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/accuracy")] == [1408, 2816, 4224]
    assert {"config.yaml", "result.json"} <= {artifact.path for artifact in client.list_artifacts(run.info.run_id)}


@pytest.mark.slow
def test_the_link_opens_on_the_comparison(sweep):
    from playwright.sync_api import expect, sync_playwright

    ui = start("ui", "--port", "0", cwd=sweep[0])
    try:
        link = re.search(r"http://127\.0\.0\.1:\S+", ui.stdout.readline())[0]
        servers = psutil.Process(ui.pid).children(recursive=True)
        with sync_playwright() as playwright:
            page = browser(playwright).new_page(viewport={"width": 1700, "height": 900})
            page.goto(link)
            for column in ("speed/samples_per_s", "memory/peak_mb", "val/accuracy"):
                expect(page.get_by_role("columnheader").filter(has_text=column).first).to_be_visible(timeout=90_000)
            name_column = page.get_by_role("columnheader").filter(has_text="Run Name").first
            expect(name_column).to_have_css("width", "300px")  # at MLflow's own width, names are cut before they differ
            for trial in sweep[3]["trials"]:
                expect(page.get_by_text(trial["label"], exact=True).first).to_be_visible()
                expect(
                    page.get_by_text(str(trial["metrics"]["speed/samples_per_s"]).removesuffix(".0")).first
                ).to_be_visible()
            page.goto(link + "&compareRunsMode=CHART")
            expect(page.get_by_text("speed/samples_per_s vs. val/accuracy").first).to_be_visible(timeout=60_000)
    finally:
        ui.send_signal(signal.SIGKILL)
        ui.communicate()
    until(lambda: not alive(servers), 30)


@pytest.mark.exhaustive
def test_a_failed_trial_is_a_row_and_the_sweep_goes_on():
    words = *custom("faulty", fault="raise,diverge,hang,null"), "batch_size=8", "micro_batch_size=4,3", "timeout=8"
    status, text, content = command("run", "-m", *words, "max_epochs=3")
    statuses = [trial["status"] for trial in content["trials"]]
    assert statuses[::2] == ["crashed", "diverged", "timeout", "ok"] and set(statuses[1::2]) == {"unsupported"}
    assert status == 1 and "the user's own mistake" in text and "projects.py" in text and "micro_batch_size=2" in text
    assert "in training_step" in Path(content["trials"][4]["folder"], "stacks.txt").read_text()
    _, runs = stored_runs()
    assert [run.data.tags["status"] for run in runs] == statuses
    assert [run.info.status for run in runs] == ["FINISHED" if status == "ok" else "FAILED" for status in statuses]


@pytest.mark.exhaustive
def test_run_from_a_script_without_a_main_guard():
    Path("script.py").write_text(
        "import json, torch, lightning, trainperf\n"
        "class Net(lightning.LightningModule):\n"
        "    def __init__(self):\n"
        "        super().__init__(); self.layer = torch.nn.Linear(2, 1)\n"
        "    def training_step(self, batch, i): return self.layer(batch).square().mean()\n"
        "    def validation_step(self, batch, i): self.log_dict({'acc@1': 0.25, 'acc1': 0.5, 'f1': 0.75})\n"
        "    def configure_optimizers(self): return torch.optim.Adam(self.parameters())\n"
        "data = torch.utils.data.DataLoader(torch.ones(8, 2), 2)\n"
        "result = trainperf.run(lambda: (Net(), data, data), trainperf.Settings(workers=1), metric='f1', max_epochs=2)\n"
        "print(json.dumps(result.to_json()))\n"
    )
    result = json.loads(subprocess.check_output([sys.executable, "script.py"]))
    assert (result["status"], result["metric"], result["applied"]["workers"]) == ("ok", "f1", 1)
    metrics = stored_runs()[1][0].data.metrics
    assert (metrics["acc_at_1"], metrics["acc1"]) == (0.25, 0.5)


@pytest.mark.exhaustive
def test_a_sweep_through_submitit():
    words = *custom("mlp"), "devices=1,2", "accelerator=cpu", "hydra/launcher=submitit_local"
    status, text, content = command("run", "-m", *words, "max_epochs=3")
    assert status == 0, text
    assert [trial["label"] for trial in content["trials"]] == ["devices=1", "devices=2"]
    assert (
        stored_runs()[1][0].info.status == "FINISHED"
        and content["trials"][1]["metrics"]["speed/scaling_efficiency"] > 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", *exhaustive("git")])
def test_installed_outside_the_checkout(source, tmp_path):
    def run(*words, **options):
        return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, **options).stdout

    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).is_file(), files):
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        Path("copy", name).write_bytes((ROOT / name).read_bytes())
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "copy")
        (requirement,) = Path("dist").resolve().glob("*.whl")
    else:
        run(
            "sh",
            "-c",
            "git init -q . && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a",
            cwd="copy",
        )
        requirement = f"git+file://{tmp_path}/copy"
    # The dependencies are borrowed from this environment, by a path that does not run its editable install.
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-deps", requirement)
    (site,) = Path("env").resolve().glob("lib/*/site-packages")
    assert {path.name for path in site.iterdir()} & {"trainperf", "conf", "recipes"} == {"trainperf"}
    (site / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert str(site) in run("env/bin/python", "-c", "import trainperf.recipes as r; print(r.__file__)")
    run("env/bin/trainperf", "run", "-m", "preset=baseline,fast", "max_steps=5", "--json", "out.json")
    assert [trial["status"] for trial in json.loads(Path("out.json").read_text())["trials"]] == ["ok", "ok"]

    page = (ROOT / "docs/recipes.md").read_text()
    files, (script, *_) = files_and_examples(page)
    for name, text in (files | {"script.py": f"{script}print(len(probabilities), 'batches predicted')"}).items():
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(text)
    for words in (["script.py"], re.search(r"^python (app.py .*)", page, re.MULTILINE)[1].split()):
        assert "6 batches predicted" in run(tmp_path / "env/bin/python", *words, cwd="mine")
