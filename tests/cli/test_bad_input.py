"""Every command answers wrong arguments, paths and files with one line."""

import json
import os
from pathlib import Path

import pytest
from helpers import stored_runs, trial

from trainperf.cli.main import main
from trainperf.records.trial import Options, Result
from trainperf.supervisor.session import Session


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run =3", "KEY=VALUE"),
        ("run data=image_folder data.root=~photos", "no such file or folder"),
        ("run data.name=image_folder", "data.root=PATH"),
        ("run python train.py", "goes after --"),
        ("run -m seed=range(1,5,0)", "no values"),
        ("run hydra.job.env_copy=[NOT_SET]", "NOT_SET"),
        ("run --cfg job -p data.sise", "Did you mean size?"),
        ("bench -cd ~conf", "is not a folder"),
        ("bench hydra/sweeper=optuna", "is for `trainperf run`"),
        ("diagnose -cn picture.yaml", "Save the file as UTF-8 text"),
        ("tune -cn ~conf/a.yaml", "no such file"),
        ("tune -o loop", "a loop of links"),
        ("exec ~conf/a.yaml -- python", "Cannot read"),
        ("exec workers=${nothing} -- python", "Cannot resolve workers"),
        ("compare other.json", "was not written by"),
        ("compare edited.json", "was not written by"),
        ("compare gone.json", "There is no file gone.json"),
        ("compare --target nan", "use a number"),
        ("compare tracking_uri=sqlite:///~runs/a.db", "no runs yet"),
        ("ui --port x", "--port"),
        ("cache empty", "clear"),
        ("selftest nothing", "No check"),
        ("-sc install=tcsh", "bash, zsh or fish"),
    ],
)
def test_one_line_and_no_traceback(line, message, capsys):
    Path("picture.yaml").write_bytes(bytes(range(256)))
    Path("other.json").write_text('{"trials": [{"loss": 1}]}')
    Path("edited.json").write_text(json.dumps({"trials": [{"schema": 1, "status": "ok", "metrics": {"a": "1"}}]}))
    os.symlink("loop", "loop")
    assert main(line.split()) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) == 1


def test_exec_resolves_a_files_interpolations_after_the_overrides(monkeypatch):
    Path("s.yaml").write_text("batch_size: 8\nmicro_batch_size: ${batch_size}\n")
    environments = []
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(os, "execvpe", lambda program, words, environment: environments.append(environment))
    main(["exec", "s.yaml", "batch_size=16", "workers=${oc.env:NOT_SET,3}", "--", "python"])
    assert '"micro_batch_size": 16' in str(environments) and '"workers": 3' in str(environments)


def test_a_name_that_is_not_utf_8_reaches_mlflow():
    name = os.fsdecode(b"caf\xe9")
    with Session(Options(), preload=False) as session:
        odd = trial("mlp", args={"root": name})
        session.close_trial(session.open(odd, name), odd, Result(status="crashed", reason=name))
    (run,) = stored_runs()[1]
    assert (run.info.status, run.data.params["recipe.args.root"]) == ("FAILED", "caf\\udce9")
    assert main(["compare", name]) == 2
