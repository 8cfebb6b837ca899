"""What every command's output shares: the console, progress and plain tables."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

from trainperf._utils import pauses
from trainperf._utils.streams import SafeStream
from trainperf.records import metrics
from trainperf.supervisor.session import ProgressListener

WIDTH = 100
_LOG_SECONDS = 30


def console(stderr: bool = False) -> Console:
    """Users' names and messages are printed as they are, never read as markup."""
    file: Any = SafeStream(sys.stderr if stderr else sys.stdout)
    out = Console(file=file, markup=False, highlight=False, emoji=False)
    out.width = min(out.width, WIDTH) if out.is_terminal else WIDTH
    return out


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """The first `text_columns` hold words, and may wrap. The others hold figures, and never do."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for i, header in enumerate(headers):
        if i < text_columns:
            grid.add_column(header, overflow="fold")
        else:
            grid.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*row)
    return grid


def quality_header(metric: str | None) -> str:
    return (metric or "quality").removeprefix("val/")[:14]


def format_quality(value: float | None, metric: str | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if metric == metrics.VAL_ACCURACY else f"{value:.4g}"


def figure(value: float | None, percent: bool = False) -> str:
    if value is None:
        return "-"
    if percent:
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Display(ProgressListener):
    """A bar on a terminal, and a line now and then in a log. Both go to stderr."""

    def __init__(self, trials: int = 1) -> None:
        self.out = console(stderr=True)
        self.trials, self.finished = trials, 0
        label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=55))
        columns = label, BarColumn(15), TextColumn("{task.fields[left]}", markup=False)
        # Redrawn only when there is news: a refresh thread would take time from the trial.
        self._bar = Progress(
            *columns, console=self.out, auto_refresh=False, transient=True, disable=not self.out.is_terminal
        )
        self._task = self._bar.add_task("", total=None, left="")
        self._text, self._logged = "", pauses.clock()
        self._first: tuple[float, float] | None = None
        self._began: float | None = None
        self._finished_at = 0.0

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self.out.print(text, soft_wrap=True)

    def trial_done(self, text: str) -> None:
        self.finished, self._finished_at = self.finished + 1, pauses.clock()
        self.say(f"[{self.finished}/{self.trials or '?'}] {text}")

    def progress(self, text: str, done: float = 0, total: float | None = None) -> None:
        now = pauses.clock()
        if text != self._text or not done:
            self._text, self._first = text, None
        if total and self._began is None:
            self._began = now
        if done and self._first is None:
            self._first = now, done
        left = self._left(now, done, total)
        self._bar.update(self._task, description=text, completed=done, total=total or 1, left=left, refresh=True)
        if not self.out.is_terminal and now - self._logged > _LOG_SECONDS:
            self._logged = now
            self.say(f"{text} {left}")

    def _left(self, now: float, done: float, total: float | None) -> str:
        if not total or not self._first or done <= self._first[1] or self._began is None:
            return ""
        pace = (now - self._first[0]) / (done - self._first[1])
        text = f"{done / total:.0%}, {duration(pace * (total - done))} left"
        if (later := self.trials - self.finished - 1) > 0:
            each = (self._finished_at - self._began) / self.finished if self.finished else pace * total
            text += f", {duration(pace * (total - done) + later * max(0, each))} in all"
        return text
