"""What a step logs and returns for each piece, joined into what it would have said of the whole batch."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


@dataclass
class Report:
    """One piece's calls of `self.log`, by name, and its output."""

    samples: int
    logged: dict[str, dict[str, Any]] = field(default_factory=dict)
    output: Any = None

    def logger(self, log: Callable[..., None]) -> Callable[..., None]:
        """Stands in for the module's `log`."""

        def record(name: str, value: Any, *args: Any, **options: Any) -> None:
            if args:
                options = dict(zip(list(inspect.signature(log).parameters)[2:], args, strict=False)) | options
            self.logged[name] = {"value": _detached(value), **options}

        return record

    @property
    def extras(self) -> dict[str, Any]:
        return {k: v for k, v in self.output.items() if k != "loss"} if isinstance(self.output, Mapping) else {}

    def numbers(self) -> dict[str, float]:
        named = {f"log {name}": call["value"] for name, call in self.logged.items()}
        named |= {f"output {key}": value for key, value in self.extras.items()}
        return {name: float(value) for name, value in named.items() if _is_number(value)}


@dataclass
class Joiner:
    """`summed` and `losses` name the numbers that were seen to add up, and to equal the loss."""

    reports: list[Report]
    loss: torch.Tensor | None
    summed: Collection[str]
    losses: Collection[str]

    def log(self, log: Callable[..., None]) -> None:
        for name in dict.fromkeys(name for report in self.reports for name in report.logged):
            calls = [(report.samples, report.logged[name]) for report in self.reports if name in report.logged]
            sizes = [call.get("batch_size") or samples for samples, call in calls]
            options = dict(calls[-1][1])
            reduction = options.get("reduce_fx", "mean")
            reduction = getattr(reduction, "__name__", reduction)
            options["value"] = self._number(f"log {name}", [call["value"] for _, call in calls], sizes, reduction)
            if options.get("batch_size") is not None:
                options["batch_size"] = sum(sizes)
            log(name, **options)

    def extras(self) -> dict[str, Any]:
        joined = {}
        for key in dict.fromkeys(key for report in self.reports for key in report.extras):
            having = [report for report in self.reports if key in report.extras]
            joined[key] = self._member(f"output {key}", [r.extras[key] for r in having], [r.samples for r in having])
        return joined

    def _member(self, name: str, values: list[Any], sizes: list[int]) -> Any:
        last = values[-1]
        if isinstance(last, Mapping) and all(isinstance(v, Mapping) and v.keys() == last.keys() for v in values):
            return {key: self._member(name, [value[key] for value in values], sizes) for key in last}
        if all(isinstance(v, list) and len(v) == size for v, size in zip(values, sizes, strict=True)):
            return [item for value in values for item in value]
        if all(
            torch.is_tensor(v) and v.shape == (size, *last.shape[1:]) for v, size in zip(values, sizes, strict=True)
        ):
            return torch.cat([value.detach() for value in values])
        return self._number(name, values, sizes, "mean")

    def _number(self, name: str, values: list[Any], sizes: list[int], reduction: str) -> Any:
        """Anything else, such as a torchmetrics Metric, which has seen every piece, is passed on as it is."""
        if not all(map(_is_number, values)):
            return values[-1]
        if name in self.losses and self.loss is not None:
            joined = self.loss
        else:
            stacked = torch.stack([torch.as_tensor(_detached(value)).reshape(()).float() for value in values])
            if name in self.summed or reduction in _REDUCTIONS:
                joined = _REDUCTIONS["sum" if name in self.summed else reduction](stacked)
            else:  # a piece without targets reports NaN
                weights = stacked.new_tensor(sizes) * ~stacked.isnan()
                joined = (stacked.nan_to_num(0.0) * weights).sum() / weights.sum()
        if torch.is_tensor(values[-1]):
            is_whole = not values[-1].is_floating_point() and name in self.summed
            return joined.round().to(values[-1].dtype) if is_whole else joined
        return values[-1] if len(set(values)) == 1 and name not in self.summed else float(joined)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)


def _detached(value: Any) -> Any:
    return value.detach() if torch.is_tensor(value) else value
