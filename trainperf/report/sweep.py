"""The table that closes `trainperf run`."""

import os
from collections import defaultdict

from rich.console import Console

from trainperf import metrics
from trainperf.analysis.comparison import can_differ, workload
from trainperf.analysis.scaling import ranks_of
from trainperf.report.terminal import figure, table
from trainperf.trial import LOG_FILE, Result

_SPEED = metrics.SAMPLES_PER_S
_ROOM_FOR_SETTINGS = 40


def one_line(result: Result) -> str:
    if result.status != "ok":
        return f"{result.label}: {result.status}"
    quality = f", {result.metric} {result.quality:.4g}" if result.quality is not None else ""
    return f"{result.label}: {figure(result.metrics.get(_SPEED))} samples/s{quality}"


def print_sweep(out: Console, results: list[Result], varied: list[dict[str, str]]) -> None:
    """`varied` holds, for each result, the overrides that tell it from the others."""
    keys = list(varied[0]) if varied else []
    cells = [
        [value + "*" * (key in r.no_effect) for key, value in v.items()] for r, v in zip(results, varied, strict=False)
    ]
    widths = [max(len(key), *(len(row[i]) for row in cells)) + 2 for i, key in enumerate(keys)]
    if not keys or sum(widths) > _ROOM_FOR_SETTINGS:
        keys, cells = ["settings"], [[result.label] for result in results]
    named = {result.metric for result in results if result.metric}
    quality = next(iter(named)).removeprefix("val/")[:14] if len(named) == 1 else "quality"
    headers = ["#", *keys, "samples/s", "vs 1st", "peak MB", "wait", "warm-up", quality]
    rows = []
    alike: dict[object, list[Result]] = defaultdict(list)
    for i, result in enumerate(results):
        peers = alike[frozenset(workload(result).items())]
        rows.append([str(i + 1), *cells[i], *_figures(result, peers)])
        peers += [result] * (result.status == "ok")
    out.print()
    out.print(table(headers, rows, text_columns=1 + len(keys)))
    out.print()
    for text, numbers in _remarks(results).items():
        who = "" if len(numbers) == len(results) else f"#{', #'.join(map(str, numbers))}: "
        out.print(who + text, soft_wrap="/" in text)
    shown = set()
    for i, result in enumerate(results):
        if result.traceback and result.traceback not in shown:
            shown.add(result.traceback)
            out.print(f"\n#{i + 1}: {result.traceback.rstrip()}", soft_wrap=True)
    if sum(result.status == "ok" for result in results) > 1:
        out.print("Each row is one run, too few for an interval: identical runs can differ by 10%.")


def _ratio(result: Result, peers: list[Result]) -> str:
    """`peers` are the earlier runs of the same workload."""
    if result.no_effect and not all(can_differ(run, result) for run in peers):
        return "no effect"
    first = next((run for run in peers if _SPEED in run.metrics), result)
    return f"{result.metrics[_SPEED] / first.metrics[_SPEED]:.2f}x" if _SPEED in result.metrics else "-"


def _figures(result: Result, peers: list[Result]) -> list[str]:
    if result.status != "ok":
        return [result.status, *[""] * 5]
    found = result.metrics
    quality = (
        figure(result.quality, percent=True) if result.metric == metrics.VAL_ACCURACY else _precise(result.quality)
    )
    wait = f"{found[metrics.DATA_WAIT]:.0%}" if metrics.DATA_WAIT in found else "-"
    speed, memory = figure(found.get(_SPEED)), figure(found.get(metrics.PEAK_MB))
    return [speed, _ratio(result, peers), memory, wait, f"{found.get(metrics.WARMUP_S, 0):.1f} s", quality]


def _precise(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _remarks(results: list[Result]) -> dict[str, list[int]]:
    remarks = defaultdict(list)
    for number, result in enumerate(results, 1):
        found = result.metrics
        texts = [result.reason] if result.reason else []
        if result.status == "crashed" and not result.traceback and os.path.exists(log := f"{result.folder}/{LOG_FILE}"):
            texts.append(f"Its output is in {os.path.relpath(log)}")
        texts += [f"* {key} has no effect: {why}." for key, why in result.no_effect.items()] + result.notes
        if metrics.CACHE_FILL_S in found:
            texts.append(f"The cache took {found[metrics.CACHE_FILL_S]:.1f} s to fill or open, apart from the warm-up.")
        if metrics.TOKENS_PER_S in found and metrics.VAL_PERPLEXITY in found:
            texts.append(
                f"{figure(found[metrics.TOKENS_PER_S])} tokens/s, perplexity {found[metrics.VAL_PERPLEXITY]:.4g}."
            )
        if metrics.COMM_WAIT in found:
            efficiency = found.get(metrics.SCALING_EFFICIENCY)
            scaling = f", scaling efficiency {efficiency:.0%}" if efficiency else ""
            shared = " (the ranks share one CPU)" if efficiency and result.applied["accelerator"] == "cpu" else ""
            texts.append(
                f"{ranks_of(result)} ranks: {found[metrics.COMM_WAIT]:.0%} of a step waits on communication, "
                f"rank {found[metrics.SLOWEST_RANK]:.0f} is the slowest{scaling}{shared}."
            )
        for text in texts:
            remarks[text].append(number)
    return remarks
