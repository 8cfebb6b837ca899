"""The real search, with only its trials modelled: at a GPU's costs, with slow steps, and on a busy machine."""

import math
import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest

import trainperf
from trainperf._utils import machine, pauses
from trainperf.analysis import space
from trainperf.commands.tune import tuner
from trainperf.commands.tune.trials import Trials
from trainperf.commands.tune.tuner import tune_trial
from trainperf.commands.tune.verify import Verifier
from trainperf.errors import OutOfTime
from trainperf.records.equivalence import SAME, Equivalence
from trainperf.records.evidence import Evidence, InputPipeline
from trainperf.records.replays import LoaderTiming, Loading, StepTiming
from trainperf.records.trial import Options, Recipe, Result, Trial
from trainperf.records.whole_run import Durations, RunCounts, WholeRun
from trainperf.supervisor import load
from trainperf.supervisor.race import STEPS_SIDE_BY_SIDE
from trainperf.supervisor.replays import WarmProcess
from trainperf.supervisor.session import Session

SUGGESTED = {"channels_last=True": 1.15, "fused_optimizer=True": 1.05, "cudnn_benchmark=True": 1.0435}  # 1.26x
COMPILED = {f"compile={mode}": 1.3 for mode in ("default", "reduce-overhead", "max-autotune")} | {
    "compile=blocks": 1.25
}
NO_WASTE = ("trim_padding", "cache_frozen", "lazy_logits", "matmul", "convolution")


@dataclass
class Project:
    """The defaults are an fp16 script on a GPU."""

    start: float = 10
    forks: bool = True
    setup: float = 3  # of each process
    step: float = 0.12
    steps: int = 100_000
    own: dict = field(default_factory=lambda: {"accelerator": "cuda", "precision": "fp16", "workers": 8})
    gains: dict = field(default_factory=lambda: SUGGESTED | COMPILED | {"precision=tf32": 0.6})
    cores: int = 32
    compile_seconds: float = 60
    noise: float = 0.02
    burst: float = 0  # another program is busy for this long, and then rests as long
    seed: int = 0

    def __post_init__(self):
        self.now, self.others, self.starts, self.is_parked, self.compiled = 0.0, 0.0, 0, False, set()
        self.rng = random.Random(self.seed)

    def gain(self, settings):
        return math.prod(self.gains.get(f"{key}={value}", 1) for key, value in settings.items())

    def wait(self, seconds):
        """Returns the share of that time in which the other program was busy."""
        moments = [self.now + seconds * (part + 0.5) / 20 for part in range(20)]
        busy = sum(moment // self.burst % 2 for moment in moments) / 20 if self.burst else 0
        self.now, self.others = self.now + seconds, self.others + busy * seconds * self.cores
        return busy

    def spend(self, seconds):
        if seconds > self.session.seconds_left():
            self.wait(max(0, self.session.seconds_left()))
            raise OutOfTime("Its part of the budget ran out.")
        return self.wait(seconds)

    def time_steps(self, settings, count):
        """Under a burst, fewer threads look like a large gain."""
        seconds = self.step / self.gain(settings) * self.rng.lognormvariate(0, self.noise)
        return seconds * (1 + self.spend(count * seconds) * (1 if settings.get("threads") == 1 else 6))

    def compile(self, settings):
        mode = settings.get("compile", "none")
        seconds = 0 if mode == "none" else self.compile_seconds * (0.25 if mode in self.compiled else 1)
        self.spend(seconds)
        self.compiled.add(mode)
        return seconds

    def launch(self, settings):
        self.spend(self.setup + (0 if self.is_parked else self.start))
        self.starts, self.is_parked = self.starts + 1, self.forks
        return self.setup + self.compile(settings)

    def result(self, settings):
        own = {"batch_size": 64, "micro_batch_size": 64, "threads": self.cores, "prefetch": 2, "attention": "auto"}
        no_effect = {
            key: "nothing to save" for key in NO_WASTE if key in settings and self.gain({key: settings[key]}) == 1
        }
        applied = (
            trainperf.Settings().as_dict() | own | self.own | {k: v for k, v in settings.items() if k not in no_effect}
        )
        figures = {"train/samples_per_step": 64, "memory/peak_mb": 1000, "memory/host_mb": 1000}
        return Result(status="ok", applied=applied, no_effect=no_effect, metrics=figures)

    def survey(self, settings, seconds):
        setup = self.launch(settings)
        step = self.time_steps(settings, 5 if self.step > 0.5 else 3 + seconds / self.step)
        counts = RunCounts(steps=self.steps, epochs=10, validations=10, checkpoints=0, is_known=True)
        return WholeRun(
            counts=counts,
            start_s=self.start,
            setup_s=setup,
            loop=Durations(step=step),
            data_wait=0,
            steps_per_epoch=self.steps // 10,
        )

    def start_warm(self, process, folder=None):
        began, run = (
            self.now + (self.forks and not self.is_parked) * self.start,
            self.survey(process.trial.settings.given(), process.trial.seconds),
        )
        process._job, process.launch_seconds, process.restart_seconds = (
            True,
            0 if self.forks else self.start,
            self.now - began,
        )
        return self.result(process.trial.settings.given()), run

    def ask(self, process, request, kind):
        if not process._job:
            self.start_warm(process)
        process._job, changes = None, request.changes  # unless it answers in time
        if request.kind == "steps":
            setup = self.compile(changes)
            self.time_steps(changes, 1 + 2 * bool(request.checks))
            step = self.time_steps(changes, request.steps)
            proved = [key for key in request.checks if "guard" not in changes or key == "compile"]
            answer = StepTiming(forward=0.3 * step, backward=0.65 * step, optimizer=0.05 * step, setup_seconds=setup)
            answer.proved, answer.guarded = (
                proved,
                [key for key in request.checks if key in ("precision", "channels_last")],
            )
        elif request.kind == "loaders":
            self.spend(self.own["workers"] / 4 + request.seconds)
            workers = changes.get("workers", self.own["workers"])
            cpu = 0.01 * self.step * self.own["workers"]
            answer = LoaderTiming(
                train=Loading(wall=cpu / max(1, workers), cpu=cpu, receive=cpu * (not workers), workers=workers)
            )
        else:
            answer = Evidence(best_precision="bf16", pipeline=InputPipeline(why_not_fused="no", why_not_cached="no"))
        process._job = True
        return self.result(changes), answer

    def run_survey(self, session, candidate, seconds, *_):
        candidate.result = self.result(settings := candidate.trial.settings.given())
        return self.survey(settings, seconds)

    def run_round(self, session, candidates, seconds, together, until=None):
        settings = [candidate.trial.settings.given() for candidate in candidates]
        for each in settings:
            self.launch(each)
            self.time_steps(each, 1)
        count = seconds / self.step
        if until:
            count = min(STEPS_SIDE_BY_SIDE, (until - self.now) / (len(settings) * self.step))
        steps = session.load.when_quiet(lambda: [self.time_steps(each, max(3, count)) for each in settings])
        for candidate, step in zip(candidates, steps, strict=True):
            candidate.rates.append(64 / step)
            candidate.drifts.append(0.01)
            candidate.timed_seconds, candidate.warmup_seconds = (
                candidate.timed_seconds + max(3, count) * step,
                self.setup,
            )
        return True

    def run_trial(self, asked, label):
        self.launch(settings := asked.settings.given())
        self.time_steps(settings, asked.options.max_steps or (60 if self.step < 0.5 else 24))
        result = self.result(settings)
        result.equivalence = Equivalence(verdict=SAME)
        return result


@pytest.fixture
def tune(monkeypatch, tmp_path):
    def run(project, budget):
        monkeypatch.setattr(pauses, "clock", lambda: project.now)
        monkeypatch.setattr(machine, "cores", lambda: project.cores)
        monkeypatch.setattr(machine, "cpu_supports", lambda precision: precision == "bf16")
        monkeypatch.setattr(load, "time", SimpleNamespace(sleep=project.wait))  # subprocess sleeps too, as it waits
        monkeypatch.setattr(load.os, "sched_getaffinity", lambda _: range(project.cores))
        monkeypatch.setattr(load.LoadWatch, "_others_seconds", lambda _: project.others)
        monkeypatch.setattr(WarmProcess, "start", lambda *args: project.start_warm(*args))
        monkeypatch.setattr(WarmProcess, "ask", lambda *args: project.ask(*args))
        monkeypatch.setattr(WarmProcess, "stop", lambda process: setattr(process, "_job", None))
        monkeypatch.setattr("trainperf.commands.tune.trials.run_survey", project.run_survey)
        monkeypatch.setattr("trainperf.commands.tune.racing.run_round", project.run_round)
        monkeypatch.setattr("trainperf.commands.bench.run_round", project.run_round)
        session.watcher.say = print
        session.run, project.session = project.run_trial, session
        asked = Trial(recipe=Recipe.for_command(["train"]), options=Options(budget=budget))
        found = tune_trial(session, asked, {}, 0)
        assert project.now <= 1.05 * budget
        return found, project.gain(found.settings.given())

    with Session(Options(), preload=False, scratch=tmp_path) as session:
        yield run
        monkeypatch.undo()


ON_GPUS = {
    "forks, and starts in 10 s": {"setup": 1},
    "starts in 20 s": {"start": 20},
    "starts in 60 s": {"start": 60},
    "four GPUs": {"setup": 8, "own": Project().own | {"devices": 4}},
    "starts again in 10 s": {"forks": False},
    "starts again in 20 s": {"forks": False, "start": 20},
    "starts again in 60 s": {"forks": False, "start": 60},
}


@pytest.mark.parametrize("row", ON_GPUS)
@pytest.mark.parametrize(("budget", "least"), [(180, 1.255), (600, 1.255 * 1.25)])
def test_at_a_gpus_costs_it_gets_the_suggested_gain_and_then_that_of_compiling(row, budget, least, tune):
    found, gain = tune(Project(**ON_GPUS[row]), budget)
    assert gain >= least and found.speedup == pytest.approx(gain, rel=0.08), (found.overrides, found.notes)
    assert "precision" not in found.settings.given() and found.quality in ("kept", "guarded")


def test_tf32_is_chosen_once_16_bits_have_failed(tune):
    own, gains = Project().own | {"precision": "fp32"}, {"precision=bf16": 2, "precision=tf32": 1.4}
    project = Project(own=own, gains=gains, steps=800)

    def run_survey(session, candidate, *args):
        run = Project.run_survey(project, session, candidate, *args)
        candidate.result.switched_off = (
            {"precision": "it overflows"} if candidate.result.ran.precision == "bf16" else {}
        )
        return run

    project.run_survey = run_survey
    found, _ = tune(project, 180)
    assert found.settings.precision == "tf32" and "precision=bf16 failed the guard: it overflows." in found.notes


ON_A_CPU = {"own": {"accelerator": "cpu", "workers": 2}, "cores": 2, "setup": 0.5, "start": 15, "noise": 0.05}


@pytest.mark.parametrize("step", [1, 3, 5])
def test_few_slow_steps_finish_the_plan(step, tune):
    gains = {"channels_last=True": 1.2, "allocator=pooled": 1.2, "precision=bf16": 1.6, "threads=1": 0.55}
    found, gain = tune(Project(**ON_A_CPU, step=step, steps=300 // step, gains=gains), 180)
    assert found.finished and gain == pytest.approx(1.2 * 1.2 * 1.6), (found.overrides, found.out_of_time)
    assert found.run_speedup == pytest.approx(315 / (15 + 300 / gain), rel=0.15)
    assert "too short to repay" in found.skipped["compile"]


@pytest.mark.parametrize(("step", "is_raced"), [(0.05, True), (2, False)])
def test_a_dear_round_is_not_spent_on_threads_that_are_predicted_to_lose(step, is_raced, tune):
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=step, steps=int(600 / step), gains={"threads=1": 0.8})
    raced = []

    def run_round(session, candidates, *args, **options):
        raced.extend(each.label for each in candidates)
        return Project.run_round(project, session, candidates, *args, **options)

    project.run_round = run_round
    found, _ = tune(project, 180)
    assert "threads=1" in [row.label for row in found.trials]
    assert found.finished and ("threads=1" in raced) == is_raced


@pytest.mark.parametrize("has_time_to_race", [True, False])
def test_the_promise_never_holds_a_replay_against_a_real_step(has_time_to_race, tune, monkeypatch):
    gains = {"channels_last=True": 1.2, "precision=bf16": 1.25, "threads=1": 0.55}
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=3, steps=100, gains=gains)
    confirm = tuner.confirm

    def after_faster_replays(search, deadline, hard_deadline):
        for part in (search.baseline.parts[0], search.best.parts[0]):
            part.timing = replace(part.timing, forward=part.timing.forward / 2, backward=part.timing.backward / 2)
        return confirm(search, project.now, hard_deadline if has_time_to_race else project.now)

    monkeypatch.setattr(tuner, "confirm", after_faster_replays)
    found, gain = tune(project, 180)
    assert (gain, found.speedup) == pytest.approx((1.5, 1.5), rel=0.02)
    assert found.baseline_run_seconds == pytest.approx(315, rel=0.02)


def test_rounds_skip_a_slow_sanity_check_and_surveys_keep_it_as_their_validations_warm_up(tune):
    project = Project(**ON_A_CPU | {"setup": 6}, step=2, steps=1000, gains={"channels_last=True": 1.5})
    skips = {"survey": set(), "round": set()}

    def survey(settings, seconds):
        run = Project.survey(project, settings, seconds)
        return replace(run, loop=replace(run.loop, validation=20))

    def run_survey(session, candidate, *args):
        skips["survey"].add(candidate.trial.skips_sanity_check)
        return Project.run_survey(project, session, candidate, *args)

    def run_round(session, candidates, *args, **options):
        skips["round"].update(each.trial.skips_sanity_check for each in candidates)
        return Project.run_round(project, session, candidates, *args, **options)

    project.survey, project.run_survey, project.run_round = survey, run_survey, run_round
    tune(project, 180)
    assert skips == {"survey": {False}, "round": {True}}


def test_a_setting_that_slows_the_run_is_taken_out_of_the_suggested_ones(tune):
    gains = {"channels_last=True": 0.8, "fused_optimizer=True": 1.5, "threads=1": 0.55}
    found, _ = tune(Project(**ON_A_CPU | {"noise": 0.01}, step=0.05, steps=3000, gains=gains), 180)
    hidden_from_replays = {"allocator=pooled", "persistent_workers=true"}
    assert set(found.overrides) == {"fused_optimizer=true"} | hidden_from_replays
    assert found.added[0].gain == pytest.approx(1.5, rel=0.05)
    assert [row.gain for row in found.trials if row.outcome == "chosen"] == [pytest.approx(found.run_speedup, rel=0.05)]


def test_a_kernel_that_the_winning_precision_does_not_use_is_not_timed_again(tune):
    gains = {"convolution=winograd": 1.2, "allocator=pooled": 1.2, "precision=bf16": 2, "threads=1": 0.55}
    project = Project(**ON_A_CPU, step=0.5, steps=600, gains=gains)

    def result(settings):
        found = Project.result(project, settings)
        if settings.get("precision") == "bf16" and "convolution" in settings:
            found.no_effect["convolution"] = "it is for fp32"
        return found

    project.result = result
    found, _ = tune(project, 180)
    assert found.settings.precision == "bf16"
    assert not [row.label for row in found.trials if "winograd" in row.label and "bf16" in row.label]


def test_settings_that_do_the_same_work_share_one_gain(tune):
    project = Project(**ON_A_CPU | {"noise": 0.005}, step=0.05, steps=3000)
    project.own = project.own | {"persistent_workers": True}
    project.gain = lambda settings: 3 if settings.keys() & {"channels_last", "fused_optimizer"} else 1
    found, _ = tune(project, 180)
    (added,) = (each for each in found.added if each.gain)
    assert len({"channels_last", "fused_optimizer"} & found.settings.given().keys()) == 1
    assert added.gain == pytest.approx(3, rel=0.05)


def test_a_machine_that_slows_down_changes_neither_a_settings_worth_nor_a_rows_step(tune):
    gains = {"channels_last=True": 1.3, "fused_optimizer=True": 1.1, "threads=1": 0.55}
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=1, steps=300, gains=gains)

    def ask(process, request, kind):
        if "fused_optimizer" in request.changes and "channels_last" not in request.changes:  # the ablation has begun
            project.step = 1.25
        return Project.ask(project, process, request, kind)

    project.ask = ask
    found, _ = tune(project, 180)
    worths = {key: each.gain for each in found.added for key in each.settings if each.gain}
    assert worths == pytest.approx({"channels_last": 1.3, "fused_optimizer": 1.1}, rel=0.02)
    steps = {row.outcome: row.step_ms for row in found.trials}
    assert (steps["baseline"], steps["chosen"]) == pytest.approx((1000, 1000 / 1.43), rel=0.02)


def test_beside_a_cache_of_frozen_layers_a_setting_is_judged_by_the_epoch_that_fills_it(tune):
    gains = {"cache_frozen=True": 40, "channels_last=True": 1.4, "convolution=winograd": 0.7}
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=0.2, steps=1000, gains=gains)
    project.gain = lambda settings: 40 if "cache_frozen" in settings else Project.gain(project, settings)
    found, _ = tune(project, 180)
    assert found.settings.cache_frozen and found.settings.channels_last and found.settings.convolution == "default"


def allow_caching(project, uncached, cached, fill_seconds=0, switched_off=()):
    """`uncached` and `cached` are what its loader then takes."""

    def ask(process, request, kind):
        result, answer = Project.ask(project, process, request, kind)
        if request.kind == "describe":
            answer.pipeline.why_not_cached = None
        elif request.kind == "loaders" and "cache" in request.changes:
            answer = LoaderTiming(train=cached, setup_seconds=fill_seconds)
            result.no_effect = result.switched_off = dict(switched_off)
        elif request.kind == "loaders":
            answer = LoaderTiming(train=uncached)
        return result, answer

    project.ask = ask


def test_a_loader_is_not_credited_with_a_cache_that_was_switched_off_while_it_was_timed(tune):
    project = Project(own=Project().own | {"workers": 2}, gains={})
    slow, fast = (Loading(wall=cpu / 2, cpu=cpu, receive=cpu / 2, workers=2) for cpu in (0.1, 0.001))
    allow_caching(project, slow, fast, switched_off={"cache": "in validation"})
    found, _ = tune(project, 180)
    assert any("failed the guard" in note for note in found.notes)
    assert max(row.gain for row in found.trials if "cache" not in row.label and "compile" not in row.label) < 1.1


def test_a_cache_that_the_run_does_not_repay_does_not_sink_the_other_suggestions(tune, capsys):
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=0.2, steps=200, gains={"channels_last=True": 1.3})
    loading = Loading(wall=0.002, cpu=0.02, workers=2)
    allow_caching(project, loading, loading, fill_seconds=20)
    found, _ = tune(project, 180)
    assert any("cache=disk" in row.label for row in found.trials)
    first = next(line for line in capsys.readouterr().out.splitlines() if "A first answer" in line)
    assert "channels_last" in first and "cache" not in first and found.first_answer_s < 35


def test_a_cache_that_costs_more_than_it_saves_is_dropped_on_one_timing(tune, monkeypatch):
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=0.2, steps=1000, gains={"channels_last=True": 1.5})
    loading = Loading(wall=0.002, cpu=0.01, workers=2)
    allow_caching(project, loading, loading, fill_seconds=11)
    monkeypatch.setattr("trainperf.commands.tune.racing._MOST_PASSES", 0)
    found, _ = tune(project, 180)
    assert any("cache=disk" in row.label for row in found.trials) and found.settings.cache == "none"


def test_a_round_that_overruns_makes_the_next_ones_dearer(tune, monkeypatch):
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=0.2, steps=1500, gains={"fused_optimizer=True": 1.3})
    rounds, learn = [], Trials.learn_from_round

    def run_round(*args, **options):
        project.spend(10)
        return Project.run_round(project, *args, **options)

    def learn_and_compare(trials, candidates, seconds):
        before = trials.seconds_for_round(candidates)
        learn(trials, candidates, seconds)
        rounds.append((before, seconds, trials.seconds_for_round(candidates)))

    project.run_round = run_round
    monkeypatch.setattr(Trials, "learn_from_round", learn_and_compare)
    tune(project, 180)
    before, real, after = rounds[0]
    assert before < real / 2 and after == pytest.approx(real)


def test_a_cheap_rounds_overrun_is_not_multiplied_into_that_of_the_slow_baseline(tune, monkeypatch):
    project = Project(**ON_A_CPU | {"noise": 0.001}, step=4, steps=100, gains={"fused_optimizer=True": 5})
    confirm = tuner.confirm

    def after_an_overrun(search, *deadlines):
        trials, cheap, dear = search.trials, [search.best] * 2, [search.baseline, search.best]
        before = trials.seconds_for_round(dear)
        trials.learn_from_round(cheap, trials.seconds_for_round(cheap) + 10)
        assert trials.seconds_for_round(dear) == pytest.approx(before + 10)
        return confirm(search, *deadlines)

    monkeypatch.setattr(tuner, "confirm", after_an_overrun)
    found, _ = tune(project, 180)
    assert found.speedup == pytest.approx(5, rel=0.05) and not any("No time was left" in each for each in found.notes)


def test_workers_that_are_suggested_persist():
    project = Project(own=Project().own | {"workers": 0})
    state = space.SearchState(project.result({}).ran, space.WorkloadProfile(bottleneck="input"))
    suggested = space.suggested(state, {})
    assert suggested["workers"] > 0 and suggested["persistent_workers"]


def test_a_cache_whose_loader_was_timed_counts_as_guarded_without_time_for_a_survey(tune, monkeypatch):
    project = Project(own=Project().own | {"workers": 0}, gains={"cache=disk": 2})
    allow_caching(project, *(Loading(wall=cpu, cpu=cpu, receive=cpu) for cpu in (0.06, 0.001)))
    monkeypatch.setattr(Verifier, "_drop_what_the_guard_ends", lambda verifier: project.spend(math.inf))
    found, _ = tune(project, 180)
    assert found.settings.cache == "disk" and found.quality == "guarded"


@pytest.mark.parametrize(("steps", "compiles"), [(500, False), (100_000, True)])
def test_compiling_counts_against_the_length_of_the_run(steps, compiles, tune):
    found, _ = tune(Project(steps=steps), 600)
    assert ("compile" in found.settings.given()) == compiles and found.finished


def test_no_longer_search_is_suggested_than_could_pay(tune):
    slow = ON_A_CPU | {"step": 9, "gains": SUGGESTED}
    short, _ = tune(Project(**slow, steps=20), 110)
    long, _ = tune(Project(**slow, steps=5000), 110)
    assert not short.finished and short.suggested_budget is None
    assert not long.finished and 110 < long.suggested_budget < 0.1 * long.baseline_run_seconds


@pytest.mark.parametrize("seed", range(5))
def test_bursts_of_another_program_neither_hide_a_gain_nor_inflate_it(seed, tune):
    gains = {"fused_optimizer=True": 1.5, "allocator=pooled": 1.3, "threads=1": 0.7, "precision=bf16": 0.8}
    project = Project(**ON_A_CPU, step=0.01, steps=12_000, gains=gains, burst=2 + 0.7 * seed, seed=seed)
    found, gain = tune(project, 120)
    assert gain == pytest.approx(1.95) and found.run_speedup == pytest.approx(135 / (15 + 120 / gain), rel=0.2)
