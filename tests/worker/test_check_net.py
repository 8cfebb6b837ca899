"""With each of trainperf's precautions taken away in turn, the equivalence check alone finds the harm."""

import pytest
from helpers import trial
from worker import unmended

pytestmark = pytest.mark.slow


def outcomes(work, mended):
    by_case = {}
    for name, case in unmended.CASES.items():
        arguments = {"case": name, "mended": mended}
        result = work(trial(f"{unmended.__file__}:build", case.settings, arguments, task="check", max_epochs=3))
        assert result.status == "ok", f"{name}: {result.reason}\n{result.traceback}"
        by_case[name] = result.equivalence
        print(f"{name}: {result.equivalence}")
    return by_case


def test_nine_faults_in_ten_are_caught_and_laid_at_the_right_setting(work):
    by_case = outcomes(work, mended=False)
    missed = [name for name, outcome in by_case.items() if outcome.verdict != "differs"]
    assert len(missed) <= 0.1 * len(by_case), missed
    assert by_case["masks, beside micro-batches"].at_fault == ["checkpointing"]
    assert "generator" in by_case["block's generator"].cause and "generator" in by_case["workers' generators"].cause
    assert "global batch is 4, and 8" in by_case["divided batch"].reason


@pytest.mark.exhaustive
def test_with_the_precautions_there_is_no_alarm(work):
    assert {name: outcome for name, outcome in outcomes(work, mended=True).items() if outcome.verdict != "same"} == {}
