"""The table that closes `trainperf run`."""

import os
from collections import defaultdict

from rich.console import Console

from trainperf.analysis.differences import Versions, can_differ, workload
from trainperf.analysis.grouping import compare_runs
from trainperf.analysis.seeds import same_seed_notes
from trainperf.records import metrics
from trainperf.records.equivalence import NOT_CHECKED
from trainperf.records.metrics import direction_sentence
from trainperf.records.trial import LOG_FILE, Result
from trainperf.report.comparison import cells, legend, numbered_notes
from trainperf.report.terminal import figure, format_quality, quality_header, table

_ROOM_FOR_SETTINGS = 40


def one_line(result: Result) -> str:
    if result.status != "ok":
        return f"{result.label}: {result.status}"
    quality = f", {result.metric} {result.quality:.4g}" if result.quality is not None else ""
    return f"{result.label}: {figure(result.metrics.get(metrics.SAMPLES_PER_S))} samples/s{quality}"


def print_sweep(out: Console, results: list[Result], varied: list[dict[str, str]]) -> None:
    """`varied` holds, for each result, the overrides that tell it from the others."""
    keys, settings = _settings_columns(results, varied)
    named = {result.metric for result in results if result.metric}
    quality = quality_header(named.pop() if len(named) == 1 else None)
    headers = ["#", *keys, "samples/s", "vs 1st", "peak MB", "wait", "warm-up", quality, "training"]
    versions = Versions()
    works = [frozenset((workload(result) | versions.of(result)).items()) for result in results]
    several_workloads = len(set(works)) > 1
    ratios = _ratios(results, works)
    rows = [[str(i + 1), *settings[i], *_figures(result, ratios[i])] for i, result in enumerate(results)]
    out.print()
    out.print(table(headers, rows, text_columns=1 + len(keys)))
    out.print()
    for text in numbered_notes([_notes(result, results) for result in results]):
        out.print(text, soft_wrap="/" in text)
    if several_workloads:
        out.print("The rows train different things. A ratio is against the first row that trains the same.")
    shown = set()
    for i, result in enumerate(results):
        if result.traceback and result.traceback not in shown:
            shown.add(result.traceback)
            out.print(f"\n#{i + 1}: {result.traceback.rstrip()}", soft_wrap=True)
    if sum(result.status == "ok" for result in results) > 1:
        _print_verdicts(out, results)


def _print_verdicts(out: Console, results: list[Result]) -> None:
    comparison = compare_runs([("", results)], kind="sweep")
    if len(comparison.rows) < 2 or all(row.runs < 2 for row in comparison.rows):
        out.print("Each row is one run, too few for an interval: identical runs can differ by 10%.")
        return
    out.print("\nOver the seeds:\n")
    out.print(table(*cells(comparison), text_columns=2))
    out.print(f"\n{legend(comparison)}\n")
    out.print(comparison.recommendation, style="bold")


def _settings_columns(results: list[Result], varied: list[dict[str, str]]) -> tuple[list[str], list[list[str]]]:
    """A column for each swept key if they fit, and else one of labels. A star marks a setting without effect."""
    keys = list(varied[0]) if varied else []
    rows = [
        [f"{value}*" if key in result.no_effect else value for key, value in swept.items()]
        for result, swept in zip(results, varied, strict=False)
    ]
    widths = [max(len(key), *(len(row[i]) for row in rows)) + 2 for i, key in enumerate(keys)]
    if not keys or sum(widths) > _ROOM_FOR_SETTINGS:
        return ["settings"], [[result.label] for result in results]
    return keys, rows


def _ratios(results: list[Result], works: list[frozenset[tuple[str, str]]]) -> list[str]:
    """Each run's speed over the first of its workload. Among several workloads, the cell names that row."""
    timed: dict[object, dict[int, Result]] = defaultdict(dict)
    ratios, several_workloads = [], len(set(works)) > 1
    for number, result in enumerate(results, 1):
        peers = timed[works[number - 1]]
        if result.status != "ok" or metrics.SAMPLES_PER_S not in result.metrics:
            ratios.append("-")
            continue
        if not peers:
            ratios.append("-" if several_workloads else "1.00x")
        elif result.no_effect and not all(can_differ(peer, result) for peer in peers.values()):
            ratios.append("no effect")
        else:
            first = min(peers)
            ratio = result.metrics[metrics.SAMPLES_PER_S] / peers[first].metrics[metrics.SAMPLES_PER_S]
            ratios.append(f"{ratio:.2f}x #{first}" if several_workloads else f"{ratio:.2f}x")
        peers[number] = result
    return ratios


def _figures(result: Result, ratio: str) -> list[str]:
    if result.status != "ok":
        return [result.status, "", "", "", "", "", ""]
    measured = result.metrics
    quality = format_quality(result.quality, result.metric)
    wait = f"{measured[metrics.DATA_WAIT]:.0%}" if metrics.DATA_WAIT in measured else "-"
    speed, memory = figure(measured.get(metrics.SAMPLES_PER_S)), figure(measured.get(metrics.PEAK_MB))
    verdict = result.equivalence.verdict if result.equivalence else NOT_CHECKED
    return [speed, ratio, memory, wait, f"{measured.get(metrics.WARMUP_S, 0):.1f} s", quality, verdict]


def _notes(result: Result, results: list[Result]) -> list[str]:
    measured = result.metrics
    notes = [result.reason] if result.reason else []
    if result.status == "crashed" and not result.traceback and os.path.exists(log := f"{result.folder}/{LOG_FILE}"):
        notes.append(f"Its output is in {os.path.relpath(log)}")
    notes += [f"* {key} has no effect: {why}." for key, why in result.no_effect.items()] + result.notes
    if metrics.CACHE_FILL_S in measured:
        notes.append(f"The cache took {measured[metrics.CACHE_FILL_S]:.1f} s to fill or open, apart from the warm-up.")
    if metrics.TOKENS_PER_S in measured and metrics.VAL_PERPLEXITY in measured:
        tokens = figure(measured[metrics.TOKENS_PER_S])
        notes.append(f"{tokens} tokens/s, perplexity {measured[metrics.VAL_PERPLEXITY]:.4g}.")
    if metrics.COMM_WAIT in measured:
        notes.append(_scaling_note(result))
    config = result.config | {"seed": None}
    notes += same_seed_notes([r for r in results if r.given == result.given and r.config | {"seed": None} == config])
    if result.quality is not None:
        notes.append(direction_sentence(result.metric, result.goal))
    return notes


def _scaling_note(result: Result) -> str:
    measured, ran = result.metrics, result.ran
    text = f"{ran.ranks} ranks: {measured[metrics.COMM_WAIT]:.0%} of a step waits on communication, "
    text += f"rank {measured[metrics.SLOWEST_RANK]:.0f} is the slowest"
    if efficiency := measured.get(metrics.SCALING_EFFICIENCY):
        text += f", scaling efficiency {efficiency:.0%}"
        text += " (the ranks share one CPU)" if ran.accelerator == "cpu" else ""
    return f"{text}."
