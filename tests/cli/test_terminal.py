"""A terminal that closes, a pipe that closes and Ctrl-Z: nothing is lost, and no figure is spoilt."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import STARTED, alive, custom, exhaustive, outbox, start, until
from projects import hold_file

from trainperf.cli.main import main
from trainperf.measure.clock import DeviceMark
from trainperf.records.trial import Result

TRAINPERF = sys.executable, "-m", "trainperf"


class Terminal:
    """Runs a command on a pseudo-terminal. Only a job that it controls gets SIGHUP when it closes."""

    def __init__(self, *words, controls=True):
        self._screen, tty = pty.openpty()
        self._shown = b""
        self.process = subprocess.Popen(
            ["setsid", *(["--ctty"] if controls else []), *TRAINPERF, *words],
            stdin=tty,
            stdout=tty,
            stderr=tty,
            env=os.environ | {"TERM": "xterm"},
        )
        STARTED.append(self.process)
        os.close(tty)

    def shown(self):
        while select.select([self._screen], [], [], 0)[0]:
            self._shown += os.read(self._screen, 65536)
        return self._shown.decode(errors="replace")

    def close(self):
        os.close(self._screen)

    def hang_up(self):
        """As at a logout: the kernel's signal is followed by the shell's and the service manager's."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        self.close()
        for number in (signal.SIGHUP, signal.SIGTERM):
            time.sleep(0.02)
            self.process.send_signal(number)
        assert self.process.wait(90) == 1
        until(lambda: not alive(family), 20)


def trials():
    return json.loads(Path("out.json").read_text())["trials"]


@pytest.mark.slow
@pytest.mark.parametrize("controls", [True, False], ids=["own", "detached"])
def test_the_terminal_closes_during_run(controls):
    hold_file().touch()
    words = *custom("faulty", fault="null,hold"), "max_epochs=3", "check=false", "--json", "out.json"
    terminal = Terminal("run", "-m", *words, controls=controls)
    until(lambda: "[1/2]" in terminal.shown() and len(list(Path().glob("trainperf-runs/*/events.jsonl"))) == 2)
    if controls:
        terminal.hang_up()
    else:
        terminal.close()
        hold_file().unlink()
        assert terminal.process.wait(90) == 0
    assert [trial["status"] for trial in trials()] == ["ok", "interrupted" if controls else "ok"]


@pytest.mark.exhaustive
def test_the_terminal_closes_during_bench():
    terminal = Terminal("bench", *custom("mlp"), "threads=1,2", "budget=600", "--json", "out.json", "--csv", "out.csv")
    until(lambda: "round 2" in terminal.shown())
    terminal.hang_up()
    assert [row["status"] for row in json.loads(Path("out.json").read_text())["rows"]] == ["ok", "ok"]
    assert len(Path("out.csv").read_text().splitlines()) == 3 and list(Path().glob("trainperf-runs/*/report.html"))


@pytest.mark.exhaustive
def test_the_terminal_closes_during_tune():
    terminal = Terminal("tune", *custom("slow_data"), "budget=600", "--json", "out.json")
    until(lambda: "workers=" in terminal.shown())
    terminal.hang_up()
    assert json.loads(Path("out.json").read_text())["stopped"] and Path("tuned.yaml").exists()
    assert list(Path().glob("trainperf-runs/*/report.html"))


@pytest.mark.parametrize("form", ["table", *exhaustive("json", "markdown")])
def test_a_closed_pipe_loses_no_file_and_no_verdict(form):
    for name, rate in (("before", 100.0), ("after", 50.0)):
        result = Result(status="ok", label="a", config={"recipe": "custom"}, metrics={"speed/samples_per_s": rate})
        Path(f"{name}.json").write_text(json.dumps({"schema": 1, "trials": [result.to_json()]}))
    reading, writing = os.pipe()
    os.close(reading)
    words = "compare", "before.json", "after.json", "--csv", "c.csv", "--json", "c.json", "--format", form
    done = subprocess.run([*TRAINPERF, *words], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
    assert len(json.loads(Path("c.json").read_text())["rows"]) == len(Path("c.csv").read_text().splitlines()) - 1 == 2


def test_output_to_a_full_disk_is_an_error(monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["--version"]) == 1
    assert "No space left" in capsys.readouterr().err


def suspend(process, seconds):
    """Suspend the command alone, as Ctrl-Z does. Once its trials have followed, they all stay so for `seconds`."""
    family = psutil.Process(process.pid).children(recursive=True)
    training = [member for member in alive(family) if "trainperf.worker.server" in member.cmdline()]

    def all_are_suspended():
        return {member.status() for member in alive(training)} == {psutil.STATUS_STOPPED}

    process.send_signal(signal.SIGSTOP)
    until(all_are_suspended)
    time.sleep(seconds)
    assert all_are_suspended()
    process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_ctrl_z_pauses_the_trial_and_its_clock():
    marks, project = outbox(), Path(__file__).parents[1] / "planted_projects.py"
    words = "recipe=custom", f"recipe.target={project}:held", f"+recipe.args.folder={marks}"
    process = start("run", *words, "max_steps=30", "check=false", "--json", "out.json")
    until((marks / "held").exists)
    suspend(process, 3)
    (marks / "go").touch()
    assert process.wait(180) == 0
    wall_seconds = float((marks / "end").read_text()) - float((marks / "start").read_text())
    assert 30 * 0.05 <= trials()[0]["metrics"]["train/seconds"] <= wall_seconds - 3


@pytest.mark.exhaustive
def test_ctrl_z_spoils_no_race_and_trips_no_timeout():
    words = *custom("faulty", pause=0.02), "allocator=default,pooled", "budget=40", "timeout=40", "--json", "out.json"
    terminal = Terminal("bench", *words)
    until(lambda: "round 2" in terminal.shown())
    time.sleep(1)
    suspend(terminal.process, 45)
    until(lambda: terminal.shown() and Path("out.json").exists())
    content = json.loads(Path("out.json").read_text())
    assert content["rows"][1]["speedup"] == pytest.approx(1, abs=0.15)


def test_a_pause_is_taken_out_of_a_gpus_timeline():
    event = SimpleNamespace(elapsed_time=lambda later: 60_250.0)
    assert DeviceMark(event, paused=5.0).seconds_until(DeviceMark(event, paused=65.0)) == 0.25
