import os
import subprocess
import sys
import time

from trainperf.supervisor.load import LoadWatch

OTHERS_SECONDS = LoadWatch._others_seconds  # every test begins with a stand-in for it


def test_other_programs_count_and_trials_do_not(monkeypatch):
    """Whatever else runs here adds to both watches alike."""
    monkeypatch.setattr(LoadWatch, "_others_seconds", OTHERS_SECONDS)
    spin = "import sys, time\nprint(flush=True), input()\nwhile time.process_time() < 0.6: pass\nprint(flush=True), input()"
    with subprocess.Popen([sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as spinner:
        watches = LoadWatch(list, float), LoadWatch(lambda: [spinner.pid], float)
        spinner.stdout.readline()
        before = [watch._others_seconds() for watch in watches]
        os.write(spinner.stdin.fileno(), b"\n")
        spinner.stdout.readline()
        as_stranger, as_trial = (watch._others_seconds() - start for watch, start in zip(watches, before, strict=True))
        spinner.kill()
    assert as_stranger - as_trial > 0.3


def test_a_disturbed_measurement_is_made_again_unless_there_is_no_patience(monkeypatch):
    others, calls = [0.0], []
    monkeypatch.setattr(LoadWatch, "_others_seconds", lambda _: others[0])
    monkeypatch.setattr(time, "sleep", lambda _: None)

    def measure():
        calls.append(len(calls))
        others[0] += 10**6 * (len(calls) % 2)
        return calls[-1]

    patient, hurried = LoadWatch(list, lambda: 1000, is_patient=True), LoadWatch(list, lambda: 1000)
    assert (patient.when_quiet(measure), patient.spoiled) == (1, 0)
    assert (hurried.when_quiet(measure), hurried.spoiled) == (2, 1)
