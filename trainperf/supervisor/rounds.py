"""One round of a benchmark: a fresh process for each candidate warms up, and is then timed against the others."""

import contextlib
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from trainperf._utils import machine, pauses
from trainperf.records import metrics
from trainperf.records.trial import Result, Trial
from trainperf.supervisor.candidate import Candidate, launched
from trainperf.supervisor.devices import gpus_of
from trainperf.supervisor.launcher import Job
from trainperf.supervisor.race import TimedProcess, TimedStep, race, race_step_by_step, rate_of
from trainperf.supervisor.session import Session, seconds_running
from trainperf.tracking.trial_folder import read_events

# The share of the free memory that candidates may take together.
_USABLE_MEMORY = 0.8


def why_not_together(candidates: list[Candidate]) -> str | None:
    """Why their processes cannot all exist at once. None if they can."""

    def total_bytes(metric: str) -> float:
        return 2**20 * sum(candidate.result.metrics.get(metric, 0) for candidate in candidates)

    on_gpus = [candidate for candidate in candidates if candidate.result.ran.on_gpu]
    gpus = [gpu for candidate in on_gpus for gpu in gpus_of(candidate.trial)]
    if any(candidate.result.ran.num_nodes > 1 for candidate in candidates):
        return "they span several nodes"
    if any(candidate.result.ran.devices > 1 for candidate in on_gpus):
        return "they span several GPUs"
    if len(on_gpus) > 1 and any(gpu.exclusive for gpu in gpus):
        return "the GPU takes one process at a time"
    if total_bytes(metrics.HOST_MB) > _USABLE_MEMORY * machine.free_memory():
        return "they do not fit in memory together"
    needed = max(total_bytes(metrics.DEVICE_MB), total_bytes(metrics.PEAK_MB))
    if on_gpus and needed > _USABLE_MEMORY * min((gpu.memory or machine.free_memory() for gpu in gpus), default=0):
        return "they do not fit on the GPU together"
    return None


def run_round(
    session: Session, candidates: list[Candidate], seconds: float, together: bool, until: float | None = None
) -> bool:
    """Add one rate to each candidate that still works. The first is the baseline.

    With `until`, they are timed step by step, for longer than `seconds` if that deadline allows.
    Returns False, and adds none, if one failed while they were timed together.
    """
    # The process that starts first stays frozen longest, so every other round reverses the order.
    ordered = candidates[::-1] if len(candidates[0].rates) % 2 else candidates
    take_turns = race if until is None else functools.partial(race_step_by_step, deadline=until)
    timings = []
    for group in [ordered] if together else [[candidate] for candidate in ordered]:
        with contextlib.ExitStack() as stack:
            # Lazy, so that each is launched only after the one before has warmed up.
            launches: Iterable[_Launch] = (
                _Launch(session, each, stack.enter_context(launched(session, _timed_trial(each)))) for each in group
            )
            if _have_cores_of_their_own(group):
                launches = list(launches)
            processes = {launch: process for launch in launches if (process := launch.warm_up())}
            session.load.when_quiet(functools.partial(take_turns, list(processes.values()), seconds))
            failed = [launch for launch in processes if not launch.is_alive()]
            for launch in failed:
                launch.record_failure()
            if failed and together:
                return False
            timings += [
                (launch.candidate, process.steps(), process.faults_per_step())
                for launch, process in processes.items()
                if launch not in failed
            ]
    # Only now, so that a round that is interrupted counts for none of them.
    for timing in timings:
        _record_timing(*timing)
    return True


@dataclass(eq=False)
class _Launch:
    """A candidate's process in one round."""

    session: Session
    candidate: Candidate
    job: Job
    requested: float = field(default_factory=pauses.clock)
    process: TimedProcess | None = None

    def warm_up(self) -> TimedProcess | None:
        """Wait until it is ready to be timed, and freeze it. None if it failed before that."""
        job, candidate, ready = self.job, self.candidate, None
        while ready is None and self.is_alive():
            self.session.launcher.wait(0.01)
            ready = next((event["ready"] for event, _ in read_events(job.folder, 0) if "ready" in event), None)
        if ready is None:
            self.record_failure()
            return None
        candidate.warmup_seconds = min(candidate.warmup_seconds, pauses.clock() - self.requested)
        self.process = TimedProcess(job.folder, job.signal, self.is_alive, **ready)
        self.process.freeze()
        if candidate.is_inference:  # a batch that was frozen half-way is no latency
            self.process.settle = max(self.process.settle, 1)
        return self.process

    def is_alive(self) -> bool:
        self.session.check_time()
        self.session.launcher.wait(0)
        spent = self.process.seconds if self.process else seconds_running(self.job, self.requested)
        return not self.job.ended and spent <= (self.job.trial.options.timeout or math.inf)

    def record_failure(self) -> None:
        if self.job.ended:
            self.candidate.fail(self.session.outcome(self.job))
        else:
            reason = f"A round was still running after timeout={self.candidate.trial.options.timeout:g} s."
            self.candidate.fail(Result(status="timeout", reason=reason))


def _timed_trial(candidate: Candidate) -> Trial:
    task = "inference_timed" if candidate.is_inference else "timed_steps" if candidate.steps_only else "timed"
    return replace(candidate.trial, task=task)


def _have_cores_of_their_own(candidates: list[Candidate]) -> bool:
    """Whether they can warm up at the same time without slowing each other."""
    applied = [candidate.result.ran for candidate in candidates if candidate.result.applied]
    if len(applied) < len(candidates) or any(ran.on_gpu or ran.compile != "none" for ran in applied):
        return False
    return sum(ran.devices * (ran.threads + (ran.workers or 0)) for ran in applied) <= machine.cores()


def _record_timing(candidate: Candidate, steps: list[TimedStep], faults_per_step: float) -> None:
    half = len(steps) // 2
    candidate.rates.append(rate_of(steps))
    candidate.drifts.append(math.log(rate_of(steps[:half]) / rate_of(steps[half:])) if half else 0.0)
    candidate.faults.append(faults_per_step)
    candidate.timed_seconds += sum(step.seconds for step in steps)
    if candidate.is_inference:
        candidate.latencies += [step.seconds for step in steps]
