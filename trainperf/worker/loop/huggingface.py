"""What a trial knows of the loop of Hugging Face's Trainer: its length, its evaluation and when it saves."""

import math
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from trainperf._utils import pauses
from trainperf._utils.patch import wrap
from trainperf.measure.memory import MB
from trainperf.measure.stopwatch import Stopwatch
from trainperf.records.trial import Result
from trainperf.records.whole_run import RunCounts
from trainperf.worker.context import steps_in
from trainperf.worker.loop.source import Length
from trainperf.worker.quality import add_quality
from trainperf.worker.survey.prediction import Overhead

if TYPE_CHECKING:
    from trainperf.worker.loop.worker import LoopWorker

# Among the figures of an evaluation, these say nothing of the model.
_NO_METRICS = ("_runtime", "_per_second", "_time", "epoch", "_delta", "num_input_tokens_seen")


class TrainerLoop(TrainerCallback, Overhead):
    """It has the methods of `PlainLoop`. Create it at the first training batch."""

    has_own_epochs = False  # they are counted in steps

    def __init__(self, worker: "LoopWorker", trainer: Any) -> None:
        self.worker, self.trainer, self.args = worker, trainer, trainer.args
        state = trainer.state
        self.length = Length(state.max_steps - state.global_step, epochs=state.num_train_epochs - int(state.epoch or 0))
        self._evaluates = trainer.eval_dataset is not None and self.args.eval_strategy != "no"
        self._evaluated_at, worker.passes.is_evaluating = -1, False
        worker.on.epoch_end.insert(0, trainer.model.train)  # as its next step would
        trainer.add_callback(self)
        wrap(None, trainer, "evaluate")(self._evaluate)

    @property
    def steps_per_epoch(self) -> int | None:
        source = self.worker.passes.seen.train
        return steps_in((source and source.length) or math.inf, self.args.gradient_accumulation_steps)

    def end_epoch(self, needs_another: bool) -> bool:
        can_end = not needs_another or self.worker.passes.seen.epoch + 1 < self.length.epochs
        self.trainer.control.should_epoch_stop = can_end
        return can_end

    def end_training(self) -> None:
        self.trainer.control.should_training_stop = True

    def finish(self) -> None:
        is_current = self._evaluated_at == self.worker.monitor.steps and not self.args.load_best_model_at_end
        if self.trainer.eval_dataset is not None and not is_current:
            self.trainer.evaluate()

    def add_quality(self, result: Result) -> bool:
        best, goal = self.args.metric_for_best_model or "", "max" if self.args.greater_is_better else "min"
        monitored = [best if best.startswith("eval_") else f"eval_{best}"] if best else []
        history = self.worker.recorder.validations
        if history:
            add_quality(result, self.worker.trial.recipe, history, monitored, dict.fromkeys(monitored, goal).get)
        return bool(history)

    # As a callback

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.worker.is_endless:
            control.should_evaluate = control.should_save = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.worker.is_endless:
            control.should_save = control.should_training_stop = False  # as early stopping may ask
            control.should_evaluate = self.worker.validates and self._evaluates

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **_: Any) -> None:
        numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)}
        figures = {name: value for name, value in numbers.items() if not name.endswith(_NO_METRICS)}
        steps, validations = self.worker.monitor.steps, self.worker.recorder.validations
        if self._evaluated_at == steps:  # of another dataset, or of the best model
            validations[-1] |= figures
        else:
            self.worker.recorder.add_validation(figures)
        self._evaluated_at = steps
        if self.worker.is_endless:
            control.should_training_stop = False

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.worker.passes.is_evaluating:  # one of several datasets
            return original(*args, **kwargs)
        self.worker.passes.is_evaluating = True
        self.worker.on.validation_start()
        try:
            return original(*args, **kwargs)
        finally:
            self.worker.passes.is_evaluating = False
            self.worker.on.validation_end()

    # As the overhead of a survey

    def time_overhead(self, watch: Stopwatch) -> Overhead:
        return self

    def counts(self, steps: int, steps_per_epoch: int | None, seconds: float, validates: bool) -> RunCounts:
        counts, state = super().counts(steps, steps_per_epoch, seconds, validates), self.trainer.state

        def times(strategy: str, interval: int | None) -> int:
            return steps // interval if strategy == "steps" and interval else counts.epochs * (strategy == "epoch")

        counts.validations = times(self.args.eval_strategy, state.eval_steps) if self._evaluates else 0
        counts.checkpoints = times(self.args.save_strategy, state.save_steps)
        return counts

    def time_checkpoint(self) -> tuple[float, float]:
        folder, began = self.worker.folder / "survey-checkpoint", pauses.clock()
        self.trainer.save_model(str(folder), _internal_call=True)  # or it would push to the hub
        if not self.args.should_save:
            return 0, 0
        if not self.args.save_only_model:
            torch.save(self.trainer.optimizer.state_dict(), folder / "optimizer.pt")
        seconds, size = pauses.clock() - began, sum(file.stat().st_size for file in folder.rglob("*"))
        shutil.rmtree(folder)
        return seconds, size / MB
