"""A diagnosis on one screen, and in full as HTML."""

import os
import textwrap
from pathlib import Path

from rich.console import Console

from trainperf.analysis.diagnose import Diagnosis
from trainperf.analysis.findings import Finding
from trainperf.records import metrics
from trainperf.records.evidence import Evidence, InputStep
from trainperf.records.project_output import without_project_output
from trainperf.records.whole_run import WholeRun
from trainperf.report.html import write_page
from trainperf.report.terminal import duration, figure

_ON_SCREEN = 4
_MEANING = {
    "input": "the model waits for data",
    "compute": "the model's own arithmetic",
    "optimizer": "updating the weights",
    "communication": "exchanging gradients and weights between ranks",
    "overhead": "Python and the framework, around kernels too small to matter",
}


def write_diagnosis(path: Path, diagnosis: Diagnosis) -> None:
    evidence = Evidence.from_json(without_project_output(diagnosis.evidence))
    run = WholeRun.from_json(diagnosis.whole_run) if diagnosis.whole_run else None
    write_page(path, "diagnosis.html", diagnosis, meaning=_MEANING[diagnosis.bottleneck], seen=evidence, run=run)


def _gain(finding: Finding) -> str:
    if finding.measured:
        return f"{finding.gain:.2f}x"
    return f"up to {finding.gain:.2f}x" if finding.gain > 1.005 else ""


def _costliest_input(steps: list[InputStep]) -> str:
    total = sum(step.ms for step in steps) or 1
    costliest = sorted(steps, key=lambda step: -step.ms)[:_ON_SCREEN]
    shown = [f"{step.name} {step.ms / total:.0%}" + (" (fuses)" if step.fused else "") for step in costliest]
    return f"A sample takes {figure(total)} ms as written: {', '.join(shown)}"


def _whole_run(diagnosis: Diagnosis) -> str:
    length = f"about {duration(diagnosis.run_seconds)}" if diagnosis.run_seconds else "of unknown length"
    shares = sorted(diagnosis.run_shares.items(), key=lambda item: -item[1])
    return f"Whole run, {length}: " + ", ".join(f"{part} {share:.0%}" for part, share in shares if share >= 0.005)


def print_diagnosis(out: Console, diagnosis: Diagnosis) -> None:
    measured, step_ms = diagnosis.metrics, diagnosis.step_ms
    out.print(f"\nBottleneck: {diagnosis.bottleneck} ({_MEANING[diagnosis.bottleneck]})", style="bold")
    mfu = f", MFU {measured[metrics.MFU]:.0%}" if metrics.MFU in measured else ""
    out.print(f"Step {figure(step_ms)} ms, {figure(measured[metrics.SAMPLES_PER_S])} samples/s{mfu}")
    out.print("Time: " + ", ".join(f"{name} {ms / step_ms:.0%}" for name, ms in diagnosis.phases.items() if ms))
    if diagnosis.run_shares:
        out.print(_whole_run(diagnosis))
    parts = ", ".join(f"{part} {figure(measured.get(name))}" for part, name in metrics.MEMORY_PARTS.items())
    out.print(f"Memory: peak {figure(measured.get(metrics.PEAK_MB))} MB; {parts}")
    evidence = Evidence.from_json(diagnosis.evidence)
    if diagnosis.bottleneck == "input" and evidence.pipeline and evidence.pipeline.steps:
        out.print(_costliest_input(evidence.pipeline.steps))
    total = evidence.operator_ms or 1
    top = ", ".join(f"{module.name} {module.ms / total:.0%} ({module.bound})" for module in evidence.modules[:3])
    out.print(f"Costliest: {top}\n" if top else "")
    if not diagnosis.findings and not diagnosis.stopped:
        out.print("Nothing was found that would make this run faster here.", style="bold")
    for number, finding in enumerate(diagnosis.findings[:_ON_SCREEN], 1):
        gain = _gain(finding)
        what = " ".join(
            finding.overrides
        ) or f"In the code: {finding.module or finding.line or finding.part or ''}".strip(": ")
        out.print(f"{number}. {what}  {gain}", style="bold")
        out.print(textwrap.indent(textwrap.fill(finding.message, out.width - 3, break_long_words=False), "   "))
    out.print()
    for what, why in list(diagnosis.not_helping.items())[:_ON_SCREEN]:
        out.print(f"{what}: {why}")
    for note in diagnosis.notes:
        out.print(note)
    out.print(f"The rest: {os.path.relpath(diagnosis.report or '.')}", soft_wrap=True)
