"""Check the guard, each time by two trainings that differ only in whether it watches."""

import functools
from dataclasses import dataclass

from trainperf.commands.selftest.checks import FAILED, PASSED, Devices, project_trial, run_or_raise, seen_in
from trainperf.records.observations import Observations
from trainperf.supervisor.session import Session

# Not all of a GPU's kernels are deterministic. One other dropout mask moves the weights by much more.
_TRACE_TOLERANCE = {"cpu": 0.0, "cuda": 1e-3}
_MEMORY_TOLERANCE = 0.05


@dataclass
class GuardChecks:
    """Each check returns a status and a detail."""

    session: Session
    devices: Devices

    def catches_a_harm(self) -> tuple[str, str]:
        seen = self._train("with_dropout", "bf16", harm_from=3)
        is_caught = any("precision=bf16 is switched off" in note and "gradient" in note for note in seen.guard_notes)
        return PASSED if is_caught else FAILED, " ".join(seen.guard_notes) or "It missed a gradient of the wrong sign."

    def raises_no_false_alarm(self, precision: str) -> tuple[str, str]:
        for recurrent in (False, True):
            if problem := _why_not_quiet(self._train("with_dropout", precision, recurrent=recurrent)):
                return FAILED, problem
        return PASSED, "It checked convolutions, attention and a recurrent layer, all with dropout, and kept them."

    def leaves_no_trace(self) -> tuple[str, str]:
        if problem := _why_not_quiet(seen := self._train("with_dropout", "bf16")):
            return FAILED, problem
        detail = f"After {seen.replays} replays, the weights and buffers are within {seen.error:.1g} of those without."
        return PASSED if seen.error <= _TRACE_TOLERANCE[self.devices.accelerator] else FAILED, detail

    def needs_no_more_memory(self) -> tuple[str, str]:
        if problem := _why_not_quiet(seen := self._train("deep", "bf16")):
            return FAILED, problem
        detail = f"The peak is {seen.allocator_mb:.0f} MB with it, and {seen.unguarded_mb:.0f} MB without."
        return PASSED if seen.allocator_mb <= (1 + _MEMORY_TOLERANCE) * seen.unguarded_mb else FAILED, detail

    def _train(self, project: str, precision: str, **args: int) -> Observations:
        settings = {"accelerator": self.devices.accelerator, "precision": precision, "guard": "strict"}
        trial = project_trial(project, settings, "prove_guard", args, max_epochs=1)
        return seen_in(run_or_raise(self.session, trial, "the guard"))


def _why_not_quiet(seen: Observations) -> str:
    return " ".join(seen.guard_notes) or ("" if seen.replays else "It replayed no step.")


GUARD_CHECKS = {
    "guard=strict catches a planted harm": GuardChecks.catches_a_harm,
    **{
        f"guard=strict raises no false alarm in {name}": functools.partial(
            GuardChecks.raises_no_false_alarm, precision=name
        )
        for name in ("bf16", "fp16")
    },
    "guard=strict leaves no trace": GuardChecks.leaves_no_trace,
    "guard=strict needs no more memory": GuardChecks.needs_no_more_memory,
}
