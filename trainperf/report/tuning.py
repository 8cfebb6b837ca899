"""What `tune` found: on the terminal, as a settings file, and as HTML."""

import json
import os
import shlex
from pathlib import Path

import yaml
from rich.console import Console

from trainperf.analysis.search import Contribution
from trainperf.analysis.tuning import Tuning
from trainperf.records.equivalence import DIFFERS, SAME, Equivalence
from trainperf.records.metrics import direction_sentence
from trainperf.records.project_output import without_project_output
from trainperf.records.trial import overrides
from trainperf.report.html import write_page
from trainperf.report.terminal import duration, figure, table
from trainperf.settings import NEEDS_REPEATS
from trainperf.settings_file import FILE_VERSION


def headline(tuning: Tuning) -> str:
    if tuning.finished:
        return _result(tuning)
    if not tuning.suggested_budget:
        return f"{_result(tuning)} The plan was not finished, but the rest would cost more than it could save in a run."
    advice = f"run it again with resume=true budget={tuning.suggested_budget}"
    return f"{_result(tuning)} The plan was not finished: {advice}."


def _result(tuning: Tuning) -> str:
    if not tuning.overrides:
        found = "was found that is better" if tuning.finished else "is shown to be better so far"
        return f"Keep your baseline: nothing {found}."
    if tuning.objective == "memory" and tuning.peak_mb and tuning.baseline_peak_mb:
        return f"{tuning.peak_mb / tuning.baseline_peak_mb:.0%} of the baseline's memory. {_speed(tuning)}"
    return _speed(tuning)


def _speed(tuning: Tuning) -> str:
    """The whole run comes first, since that is what a wall clock will show."""
    if tuning.speedup is None:
        return "Its speed was not measured again, so there is no figure for it."
    interval = "" if tuning.speedup_low is None else f" ({tuning.speedup_low:.2f} to {tuning.speedup_high:.2f})"
    if tuning.run_speedup:
        return f"{tuning.run_speedup:.2f}x for your whole run, and {tuning.speedup:.2f}x in training{interval}."
    return f"{tuning.speedup:.2f}x the baseline's speed in training{interval}."


def facts(tuning: Tuning) -> list[str]:
    sentences = [*_whole_run(tuning), _quality(tuning)]
    verdict = tuning.equivalence.verdict if tuning.equivalence else None
    if tuning.equivalence and (
        verdict == DIFFERS or (verdict == SAME and tuning.overrides) or tuning.quality == "unchecked"
    ):
        sentences.append(_equivalence(tuning.equivalence))
    if tuning.overrides:
        text = f"Peak memory {figure(tuning.peak_mb)} MB against {figure(tuning.baseline_peak_mb)}."
        if tuning.host_mb and tuning.baseline_host_mb:
            host = f"{figure(tuning.host_mb)} against {figure(tuning.baseline_host_mb)}"
            text += f" On the host, with workers and caches, {host}."
        if tuning.samples_per_s:
            text = f"{figure(tuning.samples_per_s)} samples/s against {figure(tuning.baseline_samples_per_s)}. {text}"
        sentences.append(text)
    if tuning.setup_s:
        chosen = _chosen(tuning)
        work = ["compiling"] * ("compile" in chosen) + ["filling the cache"] * bool(chosen & {"cache", *NEEDS_REPEATS})
        text = f"The run counts about {figure(tuning.setup_s)} s for {' and '.join(work)}"
        if steps := tuning.break_even_steps:
            text += ", which breaks even after " + ("1 step" if steps == 1 else f"{steps:,} steps")
            text += f" of your {tuning.run_steps:,}" if tuning.run_steps else ""
        sentences.append(f"{text}.")
    return sentences


def _whole_run(tuning: Tuning) -> list[str]:
    if not tuning.overrides or not tuning.run_seconds or not tuning.baseline_run_seconds:
        return []
    times = f"about {duration(tuning.run_seconds)} instead of {duration(tuning.baseline_run_seconds)}"
    saved = f", which saves {tuning.hours_saved:.2g} h" if (tuning.hours_saved or 0) >= 0.01 else ""
    return [f"By a wall clock and from empty caches, your run will take {times}{saved}."]


def _quality(tuning: Tuning) -> str:
    text = f"Quality {tuning.quality}: {tuning.quality_reason}."
    if tuning.quality == "guarded":
        text += " The speedup assumes that none does."
    lacks_goal = tuning.metric and tuning.goal is None
    # If a check measured the metric, its reason has already given the direction.
    if lacks_goal or (
        tuning.metric and not any(check.reason == tuning.quality_reason and check.values for check in tuning.checks)
    ):
        text += f" {direction_sentence(tuning.metric, tuning.goal)}"
    return text


def _equivalence(equivalence: Equivalence) -> str:
    if equivalence.verdict == DIFFERS:
        return f"The training differs from the original, because of {' with '.join(equivalence.at_fault)}."
    if equivalence.verdict == SAME:
        left_out = f" (not compared: {', '.join(equivalence.left_out)})" if equivalence.left_out else ""
        return f"The training is the same as the original over a few short epochs{left_out}."
    return " ".join(equivalence.notes())


def _chosen(tuning: Tuning) -> set[str]:
    return {word.partition("=")[0] for word in tuning.overrides}


def exec_line(file: str, command: str) -> str:
    """The real run with a settings file. `command` is quoted already."""
    if file.startswith("-") or "=" in file:  # it would be read as an option or an override
        file = os.path.join(".", file)
    return f"trainperf exec {shlex.quote(file)} -- {command}"


def _factor(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _effect(step: Contribution) -> str:
    return ", ".join(f"{name} {_factor(x)}" for name, x in (("speed", step.gain), ("memory", step.memory)) if x)


def print_tuning(out: Console, tuning: Tuning) -> None:
    out.print(f"\n{headline(tuning)}", style="bold")
    for text in facts(tuning):
        out.print(text)
    if tuning.added:
        rows = [(overrides(step.settings), _factor(step.gain), _factor(step.memory)) for step in tuning.added]
        out.print()
        out.print(table(["what each is worth, in the search", "speed", "memory"], rows))
    out.print()
    for note in tuning.notes:
        out.print(note)
    if tuning.out_of_time:
        out.print(f"The budget left no time for {', '.join(tuning.out_of_time)}.")
    out.print(f"Tried {len(tuning.trials) - 1} beside the baseline in {duration(tuning.seconds)}.", end=" ")
    out.print(f"Report: {os.path.relpath(tuning.report or '.')}", soft_wrap=True)


def as_settings_file(tuning: Tuning, name: str = "tuned.yaml") -> str:
    def comment(text: str) -> str:
        # A line break in a user's text must not end the comment, and YAML refuses control characters.
        return "# " + "".join(character if character.isprintable() else " " for character in text).strip()

    tuning = without_project_output(tuning)
    about = [f"Written by `trainperf tune` for {overrides(tuning.workload)}", headline(tuning), *facts(tuning)]
    if command := tuning.workload.get("command"):
        about.append(f"To train with it: {exec_line(name, command)}")
    else:
        about.append(f"Use it with trainperf.Trainer({name!r}), or `trainperf run --config-name`.")
    lines = list(map(comment, about))
    lines += yaml.safe_dump({"version": FILE_VERSION, "tuned_for": tuning.hardware}, sort_keys=False).splitlines()
    lines.append("workload: " + json.dumps(tuning.shapes))  # on one line; JSON is YAML
    effects = {"guard": "back to your own precision once rounding matters"}
    for step in tuning.added:
        first, *others = step.settings
        effects |= {first: _effect(step)} | dict.fromkeys(others, f"together with {first}")
    chosen = _chosen(tuning)
    for key, value in tuning.settings.given().items():
        line = yaml.safe_dump({key: value}, default_flow_style=None if isinstance(value, tuple) else False).strip()
        remark = effects.get(key) if key in chosen else "as you set it"
        lines.append(f"{line:<26} {comment(remark)}" if remark else line)
    return "\n".join([*lines, ""])


def _memory_chart(tuning: Tuning) -> str | None:
    """Only where the choices differ in memory, since matplotlib is slow to load."""
    peaks = [trial.peak_mb for trial in tuning.trials if trial.peak_mb and trial.step_ms]
    if not peaks or min(peaks) > 0.95 * max(peaks):
        return None
    from trainperf.report.charts import speed_against_memory

    return speed_against_memory(tuning.trials)


def write_tuning(path: Path, tuning: Tuning) -> None:
    bars = [(overrides(s.settings), _factor(s.gain), _factor(s.memory), s.gain or 1) for s in tuning.added]
    scale = max([1, *(bar[-1] for bar in bars)])
    text = {"headline": headline(tuning), "facts": facts(without_project_output(tuning))}
    write_page(path, "tuning.html", tuning, bars=bars, scale=scale, chart=_memory_chart(tuning), **text)
