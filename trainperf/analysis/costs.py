"""Combine the model's time and the loaders' time, which are measured apart, into the pace of the real run."""

import math
from dataclasses import dataclass, replace

from trainperf._utils import machine
from trainperf.records.applied import Applied
from trainperf.records.replays import LoaderTiming, Loading, StepTiming
from trainperf.records.whole_run import Durations, WholeRun

# A real step and a replayed one differ by up to this share for no reason.
_NOISE = 0.1
# Validation's forward pass keeps nothing for a backward pass, but takes at least this share of training's.
_LEAST_FORWARD = 0.6


@dataclass
class RunModel:
    """Of the baseline. What its survey took beyond the model and the loaders is taken to stay under any settings."""

    survey: WholeRun
    ran: Applied
    step: StepTiming
    loader: LoaderTiming

    @classmethod
    def from_survey(
        cls, survey: WholeRun, ran: Applied, step: StepTiming | None, loader: LoaderTiming | None
    ) -> "RunModel":
        """The survey stands in for a side that could not be timed apart."""
        waited = survey.pace.step * (survey.data_wait or 0)
        step = step or StepTiming(forward=max(0, survey.loop.step - waited))
        each = waited / step.batches
        return cls(survey, ran, step, loader or LoaderTiming(train=Loading(wall=each, cpu=each, receive=each)))

    @property
    def overhead(self) -> float:
        """Seconds of a step in hooks, the framework and communication."""
        real, model = self.survey.pace.step, self.step.seconds
        unexplained = real * (1 - (self.survey.data_wait or 0)) - self._taken_by_workers() - (1 + _NOISE) * model
        return max(real - self.survey.loop.step, unexplained)

    def phases(self) -> dict[str, float]:
        """Seconds of the baseline's step. They add up to the survey's."""
        real, step = self.survey.pace.step, self.step
        copy = step.batches * self.loader.train.copy
        others = {"input": real * (self.survey.data_wait or 0) + self._taken_by_workers(), "copy": copy}
        overhead = max(0, self.overhead - copy)
        scale = max(0.1 * real, real - sum(others.values()) - overhead) / (step.seconds or math.inf)
        model = {name: scale * getattr(step, name) for name in ("forward", "backward", "optimizer")}
        phases = others | model | {"overhead": overhead}
        return {name: seconds * real / sum(phases.values()) for name, seconds in phases.items()}

    def pace(self, ran: Applied, step: StepTiming, loader: LoaderTiming, forward: float | None = None) -> Durations:
        """Under other settings. `forward` is the forward pass as validation will run it, if that differs."""
        known, before = self.survey.pace, self._step_seconds(self.ran, self.step, self.loader)
        return Durations(
            step=known.step * self._step_seconds(ran, step, loader) / before,
            epoch=self._epoch(ran, loader),
            validation=self._validation(ran, (forward or step.forward) / (self.step.forward or math.inf), loader),
        )

    def pace_if_faster(
        self, ran: Applied, step: StepTiming, loader: LoaderTiming, model: float, loading: float
    ) -> Durations:
        """If the model and the loaders took these factors of their time."""
        step = replace(
            step, forward=model * step.forward, backward=model * step.backward, optimizer=model * step.optimizer
        )
        validation = loader.validation and _scaled(loader.validation, loading)
        pace = self.pace(ran, step, replace(loader, train=_scaled(loader.train, loading), validation=validation))
        return replace(pace, epoch=pace.epoch - (1 - loading) * self._forking(ran, loader))

    def _epoch(self, ran: Applied, loader: LoaderTiming) -> float:
        known = self.survey.pace.epoch
        rest = max(0, known - self.loader.train.start) - self._forking(self.ran, self.loader)
        # The survey bounds what the baseline's own workers take to start.
        start = min(loader.train.start, known) if loader is self.loader else loader.train.start
        return rest + start + self._forking(ran, loader)

    def _forking(self, ran: Applied, loader: LoaderTiming) -> float:
        """After a fork, the model's next step copies each page that it writes. Timing the loaders cannot show that."""

        def forks_each_epoch(ran: Applied, loader: LoaderTiming) -> bool:
            return bool(loader.train.workers) and (self.survey.reloads_loaders or not ran.persistent_workers)

        if not (forks_each_epoch(self.ran, self.loader) and forks_each_epoch(ran, loader)):
            return 0
        return min(self.survey.fork_s, max(0, self.survey.pace.epoch - self.loader.train.start))

    def _step_seconds(self, ran: Applied, step: StepTiming, loader: LoaderTiming) -> float:
        return _combined(ran, step.seconds, self.overhead, loader.train, step.batches)

    def _validation(self, ran: Applied, forward_factor: float, loader: LoaderTiming) -> float:
        total, batches = self.survey.pace.validation, self.survey.validation_batches
        before = self.loader.validation or Loading()
        forward = batches * self.step.forward / self.step.batches
        waits = total < (1 + 2 * _NOISE) * batches * before.wall  # then its time says nothing of the rest
        rest = 0 if waits else total - before.start - batches * before.receive
        model = min(total, max(min(rest, forward), _LEAST_FORWARD * forward))

        def seconds(ran: Applied, factor: float, loading: Loading) -> float:
            return loading.start + _combined(ran, factor * model, max(0, rest - model), loading, batches)

        return total * seconds(ran, forward_factor, loader.validation or before) / (seconds(self.ran, 1, before) or 1)

    def _taken_by_workers(self) -> float:
        """On a CPU they slow a step down without making it wait."""
        loading, model = replace(self.loader.train, wall=0, receive=0), self.step.seconds
        busy = self.survey.pace.step * (1 - (self.survey.data_wait or 0))
        return max(0, min(busy, _combined(self.ran, model, 0, loading, self.step.batches)) - model)


def _combined(ran: Applied, model: float, serial: float, loading: Loading, batches: int) -> float:
    """`model` is the work of the device or of all compute threads, and `serial` that of the training thread alone."""
    own = model + serial + batches * loading.receive
    if not loading.workers:
        return own
    threads, cores = 0 if ran.on_gpu else ran.threads, max(1, machine.cores() // ran.devices)
    on_all_cores = (model * min(threads, cores) + serial + batches * loading.cpu) / cores
    if threads >= cores:  # they wait for each other in every operator, so a worker that takes one's core holds up all
        in_workers = max(0, batches * (loading.cpu - loading.receive))
        own += in_workers / min(loading.workers, cores, max(1, in_workers / (own or math.inf)))
    return max(own, batches * loading.wall, on_all_cores)


def _scaled(loading: Loading, factor: float) -> Loading:
    times = {name: factor * getattr(loading, name) for name in ("wall", "cpu", "receive", "start")}
    return replace(loading, **times)
