"""One round of a benchmark: a fresh process for each side, warmed up alone, then raced."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainperf._utils import machine, pauses
from trainperf.errors import Unsupported
from trainperf.records import metrics
from trainperf.records.trial import Result, Trial
from trainperf.supervisor.devices import gpus_of
from trainperf.supervisor.launcher import Job
from trainperf.supervisor.race import Runner, race
from trainperf.supervisor.session import Session, check_before_launch, seconds_running
from trainperf.tracking.trial_folder import read_events

_MB = 2**20
_HEADROOM = 0.8


@dataclass(eq=False)
class Side:
    trial: Trial
    label: str
    result: Result = field(default_factory=lambda: Result(status="ok"))
    steps_only: bool = False  # the start of each epoch is left out of its rates
    rates: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    # For each round, the logarithm of its rate in the first half over that in the second.
    drifts: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)  # for each round, the page faults in a step
    timed_seconds: float = 0.0
    ready_seconds: float = math.inf  # the least that a process took to start and warm up

    @property
    def ok(self) -> bool:
        return self.result.status == "ok"

    @property
    def infers(self) -> bool:
        return self.trial.options.mode == "inference"

    def fail(self, outcome: Result) -> None:
        self.result = replace(self.result, status=outcome.status, reason=outcome.reason, traceback=outcome.traceback)

    def interrupt(self, stop: BaseException) -> None:
        self.fail(Result(status="interrupted", reason=str(stop) or "The command was stopped."))


def pilot(session: Session, side: Side, folder: Path, task: str | None = None) -> None:
    """A few untimed steps, which find out whether it runs, what is applied, and how much memory it takes."""
    trial = replace(side.trial, task=task or ("inference_pilot" if side.infers else "pilot"))
    try:
        check_before_launch(trial)
    except Unsupported as refusal:
        side.result = Result(status="unsupported", reason=str(refusal))
        return
    job = session.launcher.start(trial, folder)
    try:
        side.result = session.watch(job, trial, f"{side.label}: first steps")
    finally:
        session.launcher.kill(job)
    if side.ok and trial.settings.micro_batch_size == "auto" and not side.infers:
        side.trial = side.trial.with_settings(micro_batch_size=side.result.ran.micro_batch_size)


def why_not_together(sides: list[Side]) -> str | None:
    """Why these cannot all be alive at once, if they cannot."""
    results = [side.result for side in sides]

    def total(name: str) -> float:
        return _MB * sum(result.metrics.get(name, 0) for result in results)

    on_gpus = [side for side in sides if side.result.ran.on_gpu]
    gpus = [gpu for side in on_gpus for gpu in gpus_of(side.trial)]
    if any(result.ran.num_nodes > 1 for result in results):
        return "they span several nodes"
    if any(side.result.ran.devices > 1 for side in on_gpus):
        return "they span several GPUs"
    if len(on_gpus) > 1 and any(gpu.exclusive for gpu in gpus):
        return "the GPU takes one process at a time"
    if total(metrics.HOST_MB) > _HEADROOM * machine.free_memory():
        return "they do not fit in memory together"
    device = max(total(metrics.DEVICE_MB), total(metrics.PEAK_MB))
    if on_gpus and device > _HEADROOM * min((gpu.memory or machine.free_memory() for gpu in gpus), default=0):
        return "they do not fit on the GPU together"
    return None


def run_round(session: Session, sides: list[Side], seconds: float, together: bool) -> bool:
    """Add one rate to every side that is still running. False if one failed mid-race, which voids the round."""
    measured = []
    for group in [sides] if together else [[side] for side in sides]:
        with contextlib.ExitStack() as stack:
            launches: Iterable[_Launch] = (stack.enter_context(_launched(session, side)) for side in group)
            if _have_cores_of_their_own(group):
                launches = list(launches)  # they start and warm up at the same time
            started = {launch.side: (launch.job, runner) for launch in launches if (runner := _frozen(session, launch))}
            race([runner for _, runner in started.values()], seconds)
            for side, (job, runner) in started.items():
                if not runner.is_alive():
                    side.fail(_outcome(session, side, job))
            if together and not all(side.ok for side in started):
                return False
            measured += [
                (side, runner.rate(), runner.steps(), runner.faults_per_step())
                for side, (_, runner) in started.items()
                if side.ok
            ]
    for side, rate, steps, faults in measured:
        side.rates.append(rate)
        side.faults.append(faults)
        side.drifts.append(_drift(steps))
        side.timed_seconds += sum(seconds for seconds, _ in steps)
        side.step_seconds += [seconds for seconds, _ in steps] if side.infers else []
    return True


def _have_cores_of_their_own(sides: list[Side]) -> bool:
    applied = [side.result.ran for side in sides if side.result.applied]
    if len(applied) < len(sides) or any(ran.on_gpu or ran.compile != "none" for ran in applied):
        return False
    return sum(ran.devices * (ran.threads + (ran.workers or 0)) for ran in applied) <= machine.cores()


def _drift(steps: list[tuple[float, float]]) -> float:
    if len(steps) < 2:
        return 0.0
    halves = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    first, second = (sum(samples for _, samples in half) / sum(seconds for seconds, _ in half) for half in halves)
    return math.log(first / second)


def _outcome(session: Session, side: Side, job: Job) -> Result:
    if job.ended:
        return job.outcome()
    return Result(status="timeout", reason=f"A round was still running after timeout={side.trial.options.timeout:g} s.")


@dataclass
class _Launch:
    side: Side
    job: Job
    requested: float


@contextlib.contextmanager
def _launched(session: Session, side: Side) -> Iterator[_Launch]:
    with tempfile.TemporaryDirectory(dir=session.launcher.scratch) as scratch:
        task = "inference_timed" if side.infers else "timed_steps" if side.steps_only else "timed"
        job = session.launcher.start(replace(side.trial, task=task), Path(scratch))
        try:
            yield _Launch(side, job, pauses.clock())
        finally:
            session.launcher.kill(job)


def _frozen(session: Session, launch: _Launch) -> Runner | None:
    """Once it has warmed up. None if it failed before that."""
    side, job, launcher = launch.side, launch.job, session.launcher
    runner, ready, timeout = None, None, side.trial.options.timeout

    def is_alive() -> bool:
        session.check_time()
        launcher.wait(0)
        spent = runner.seconds if runner else seconds_running(job, side.trial, launch.requested)
        return not job.ended and not (timeout and spent > timeout)

    while ready is None and is_alive():
        launcher.wait(0.01)
        ready = next((event["ready"] for event, _ in read_events(job.folder, 0) if "ready" in event), None)
    if ready is None:
        side.fail(_outcome(session, side, job))
        return None
    side.ready_seconds = min(side.ready_seconds, pauses.clock() - launch.requested)
    runner = Runner(job.folder, job.signal, is_alive, **ready)
    runner.freeze()
    # A latency is a step within one turn, never one that was frozen half-way.
    runner.settle = max(runner.settle, side.infers)
    return runner
