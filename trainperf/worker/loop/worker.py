"""A rank that trains by returning into the script, which was parked where its loop begins."""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from trainperf._utils.forking import flush_output, reopen_files, why_not_forkable
from trainperf._utils.patch import override, wrap
from trainperf._utils.rng import RNGState
from trainperf.errors import Unsupported
from trainperf.integrations.torch.loop import Loop
from trainperf.measure.memory import tensor_bytes
from trainperf.measure.stopwatch import Stopwatch
from trainperf.records import metrics
from trainperf.records.equivalence import NOT_CHECKED, SAME, Equivalence
from trainperf.records.trial import Result
from trainperf.settings import Settings
from trainperf.worker.context import Parked, Place, Suspendable, Worker
from trainperf.worker.loop.ending import watch_exits
from trainperf.worker.loop.passes import TrialPasses
from trainperf.worker.loop.plain import PlainLoop
from trainperf.worker.quality import add_training_loss
from trainperf.worker.seeds import seed_unseeded_rank
from trainperf.worker.survey.prediction import Overhead
from trainperf.worker.tasks.timing import pilot

# How a process that is timed asks for the training to be begun again: as it was, or with passes that end.
_AGAIN, _AGAIN_WITH_OWN_EPOCHS = 75, 76
_LEAST_STEPS_TO_REPEAT = 8
_UNKNOWN_LENGTH = "The length of the script's loop is unknown, so it runs to its end. max_steps or max_epochs ends it."
# These choose memory or threads for the same operations.
_INERT = ("allocator", "threads", "cudnn_benchmark", "guard")


class ParkedLoop(Parked):
    def __init__(self, loop: Loop, seconds: float) -> None:
        self.loop, self.seconds_to_start, self.random = loop, seconds - loop.watcher.import_seconds, RNGState()
        groups = (group for optimizer in loop.watcher.optimizers for group in optimizer.param_groups)
        self.weights = [weight for group in groups for weight in group["params"]]

    def why_not_forkable(self) -> str | None:
        return why_not_forkable(torch.nn.ParameterList(self.weights))

    def layout(self, asked: Settings) -> tuple[int, int]:
        return 1, 1

    def worker(self, place: Place) -> "LoopWorker":
        return LoopWorker(place, self)


class LoopWorker(Worker):
    script: Any = None  # a PlainLoop or a TrainerLoop, from the first training batch on

    def __init__(self, place: Place, parked: ParkedLoop) -> None:
        super().__init__(place, parked)
        self.parked, self.loop = parked, parked.loop
        self.is_endless = self.validates = self._repeats = False
        self.may_repeat_passes = True
        self._has_repeated_pass = self._has_stopped = self._is_at_limit = False
        self._expected, self._epochs = math.inf, 0
        self._losses: list[tuple[int, float, int, float]] = []  # the steps, mean loss, samples and seconds at each log

    def prepare_training(self, resumable: bool = False, validation_batches: int | None = None) -> None:
        self._attach()
        self._expected = self.trial.options.max_steps or math.inf
        self.monitor.on_step.append(self._end_at_step_limit)
        self.on.epoch_end.append(self._end_at_epoch_limit)
        if most := validation_batches:
            # What a plain loop makes of its validation is its own affair, and may need all of it.
            self.passes.limit = lambda _, length: min(length, most) if self.loop.trainer else length

    def prepare_timing(self, steps: int | None = None, validates: bool = False) -> None:
        self.is_endless, self.validates, self._expected = True, validates, steps or math.inf
        self._repeats = self.parked.is_forked and self.trial.task.startswith("timed")
        self._attach()

    def train(self) -> Suspendable[None]:
        if self._repeats:
            self._fork_for_each_attempt()
        watch_exits(self.end_script)
        self.parked.random.restore()  # also because Python's generator seeds itself anew in a forked process
        seed_unseeded_rank(self.trial.options.seed, self.rank)
        yield
        if self.script and not self.is_endless:
            self._note_length()

    def stop(self, error: BaseException | None = None) -> NoReturn:
        self._has_stopped, self.loop.watcher.is_paused = True, True
        with contextlib.suppress(StopIteration):
            Parked.suspended.throw(error) if error else next(Parked.suspended)
        raise AssertionError("a trial's process never returns")

    def end_script(self, error: BaseException | None = None) -> None:
        """The script has left its loop, or is about to exit."""
        if self._has_stopped:
            return
        if error and self._repeats and self._has_repeated_pass:  # it may have relied on the loader's length
            self._exit(_AGAIN_WITH_OWN_EPOCHS)
        try:
            if not error:
                self.loop.finish()  # which leads to `_after_training`, if there was any
        except Exception as failure:
            error = failure
        self.stop(error)

    @property
    def steps_per_epoch(self) -> int | None:
        return self.script.steps_per_epoch

    def planned_steps(self, steps_per_epoch: int | None = None) -> int | None:
        """A length that is given can only shorten the script's own."""
        options, per_epoch = self.trial.options, steps_per_epoch or self.steps_per_epoch or math.inf
        own = self.script.length.steps
        if math.isinf(own) and self.script.has_own_epochs:
            own = self.script.length.epochs * per_epoch
        planned = min(own, options.max_steps or math.inf, (options.max_epochs or math.inf) * per_epoch)
        return math.ceil(planned) if 0 < planned < math.inf else None

    def shorten_validations(self, batches: Callable[[int, float], float]) -> None:
        self.passes.limit = batches

    def end_epoch(self, needs_another: bool) -> bool:
        return self.script.end_epoch(needs_another)

    def validation_workers(self, loader: int) -> int:
        loaders, run = self.passes.validation_loaders, self.monitor.run
        if "workers" in run.settings.changed() and isinstance(run.ledger.applied.workers, int):
            return run.ledger.applied.workers
        return loaders[loader].num_workers if loader < len(loaders) else 0

    def time_overhead(self, watch: Stopwatch) -> Overhead:
        return self.script.time_overhead(watch)

    def add_quality(self, result: Result) -> None:
        if not self.script.add_quality(result):
            add_training_loss(result, self.trial.recipe, self._losses)

    def save(self, path: Path) -> str | None:
        run = self.monitor.run
        if run.adapter.is_sharded_by_script:
            return "the script shards them"
        content: dict[str, Any] = {"state_dict": run.model.state_dict(), "global_step": self.monitor.steps}
        if self.trial.options.save != "weights":
            content["optimizer_states"] = [optimizer.state_dict() for optimizer in run.optimizers]
        if self.rank == 0:
            torch.save(content, path)
        return None

    def add_check(self, result: Result) -> float:
        changed = self.trial.settings.changed().keys() - {*_INERT, *result.no_effect}
        reason = "a script's own loop cannot be run again from its start, so only the guard watches the settings"
        result.equivalence = Equivalence(verdict=NOT_CHECKED, reason=reason) if changed else Equivalence(verdict=SAME)
        result.notes += result.equivalence.notes()
        return 0

    def check(self) -> Suspendable[None]:
        yield from pilot(self, self.add_check)

    def _attach(self) -> None:
        trial, loop = self.trial, self.loop
        if trial.options.checkpoint:
            raise Unsupported("checkpoint= needs a Lightning Trainer. Give this script its own argument for resuming.")
        self._observe(loop)
        loop.configure(trial.settings, trial.recipe.blocks, trial.options.memory_budget, self.is_guarded)
        assert loop.watcher.training
        self.training = training = loop.watcher.training
        self.passes = TrialPasses(self, training.passes)
        self.passes.on_repeat.append(lambda: setattr(self, "_has_repeated_pass", True))
        loop.around_pass = self._failing_at_once(self.passes.around)
        override(training, "end_batch", self._failing_at_once(training.end_batch))
        loop.on_end.append(self._failing_at_once(self._after_training))
        self.on.batch_start.append(self._start_training)
        self._watch_interruptions()

        @wrap(None, training.adapter, "log_metrics")
        def log(_: Any, figures: dict[str, float]) -> None:
            self.log.log_metrics(figures)
            if metrics.TRAIN_LOSS in figures:
                monitor = self.monitor
                self._losses.append((monitor.steps, figures[metrics.TRAIN_LOSS], monitor.samples, monitor.seconds))

    def _watch_interruptions(self) -> None:
        """An evaluation need not use a DataLoader. The monitor's clock is resumed after each, and as a pass begins."""
        seen: set[str] = set()
        was_seen = False

        @wrap(None, self.monitor.clock, "resume")
        def resume(original: Any) -> None:
            seen.add("resumed")
            original()

        def after_step() -> None:
            nonlocal was_seen
            # What comes before every step is a part of it.
            self.was_interrupted, was_seen = bool(seen) and not was_seen, bool(seen)
            seen.clear()

        self.on.epoch_start.append(lambda: seen.discard("resumed"))
        self.on.validation_start.append(lambda: seen.add("validated"))
        self.monitor.on_step.insert(0, after_step)

    def _failing_at_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A trial's own errors must not pass through the script, which might catch them or clean up after them."""

        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                self.stop(error)

        return call

    def _start_training(self, _: object) -> None:
        if self.script:
            return
        if trainer := self.loop.trainer:
            from trainperf.worker.loop.huggingface import TrainerLoop

            self.script = TrainerLoop(self, trainer)
        else:
            self.script = PlainLoop(self)
        self.monitor.expect(self._expected if self.is_endless else min(self._expected, self.script.length.steps))
        self.training.adapter.log_interval = 1000 if self.is_endless else 5
        self.recorder.report_progress()
        self.on.train_start()

    def _end_at_step_limit(self) -> None:
        options, monitor = self.trial.options, self.monitor
        if monitor.steps == 2 and (planned := self.planned_steps()):
            monitor.total_steps = planned
            self.training.adapter.log_interval = self.recorder.log_interval()
        elif monitor.steps == 2 and not options.max_epochs:
            self.notes.append(_UNKNOWN_LENGTH)
            self.log.write(say=_UNKNOWN_LENGTH)
        limit = options.max_steps or math.inf
        if options.max_epochs and not self.script.has_own_epochs:
            if monitor.steps >= 2 and not (self.steps_per_epoch or self.passes.seen.train or options.max_steps):
                raise Unsupported("max_epochs cannot end this script, in whose loop no epochs show. Give max_steps.")
            limit = min(limit, options.max_epochs * (self.steps_per_epoch or math.inf))
        if monitor.steps >= limit:
            self._is_at_limit = True
            self.script.end_training()

    def _end_at_epoch_limit(self) -> None:
        self._epochs += 1
        if self._epochs == self.trial.options.max_epochs:
            self._is_at_limit = True
            self.monitor.train_end()
            self.script.finish()
            self.stop()

    def _after_training(self) -> None:
        if self._repeats and self.monitor.steps >= _LEAST_STEPS_TO_REPEAT:
            self._exit(_AGAIN)
        if not self.is_endless:
            self.script.finish()
        self.on.script_end()
        self.stop()

    def _note_length(self) -> None:
        options, steps = self.trial.options, self.monitor.steps
        has_all_epochs = options.max_epochs and self._epochs + 1 >= options.max_epochs
        if (options.max_steps or options.max_epochs) and not (self._is_at_limit or has_all_epochs):
            self.notes.append(f"The script's own loop ended after {steps:,} steps, and a trial cannot make it longer.")

    def _fork_for_each_attempt(self) -> None:
        """Returns in each child. A loop that counts its steps cannot be made longer, but it can be begun again."""
        flush_output()
        while pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if code < 0:
                os.kill(os.getpid(), signal.Signals(-code))
            if code not in (_AGAIN, _AGAIN_WITH_OWN_EPOCHS):
                os._exit(code)
            self.may_repeat_passes &= code == _AGAIN
        reopen_files()

    def _exit(self, code: int) -> NoReturn:
        flush_output()
        os._exit(code)

    def _weights(self) -> Iterator[torch.Tensor]:
        return iter(self.parked.weights)

    def _extra_bytes(self) -> int:
        return tensor_bytes(self.parked.weights, torch.device("cpu")) if self.parked.is_forked else 0
