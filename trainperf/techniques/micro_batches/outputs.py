"""Merge what a step logs and returns for each micro-batch into what it would have said of the whole batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

_REDUCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


@dataclass
class StepOutput:
    """Of one micro-batch. `logged` is filled by `Adapter.capture_logs`."""

    samples: int
    logged: dict[str, dict[str, Any]] = field(default_factory=dict)
    returned: Any = None

    @property
    def extras(self) -> dict[str, Any]:
        return {k: v for k, v in self.returned.items() if k != "loss"} if isinstance(self.returned, Mapping) else {}

    def numbers(self) -> dict[str, float]:
        named = {f"log {name}": call["value"] for name, call in self.logged.items()}
        named |= {f"output {key}": value for key, value in self.extras.items()}
        return {name: float(value) for name, value in named.items() if _is_number(value)}


@dataclass
class OutputMerger:
    """`summed` and `losses` name the numbers that were seen to add up, and to equal the loss."""

    outputs: list[StepOutput]
    loss: torch.Tensor | None
    summed: Collection[str]
    losses: Collection[str]

    def log(self, log: Callable[..., None]) -> None:
        for name in dict.fromkeys(name for output in self.outputs for name in output.logged):
            calls = [(output.samples, output.logged[name]) for output in self.outputs if name in output.logged]
            sizes = [call.get("batch_size") or samples for samples, call in calls]
            options = dict(calls[-1][1])
            reduction = options.get("reduce_fx", "mean")
            reduction = getattr(reduction, "__name__", reduction)
            options["value"] = self._number(f"log {name}", [call["value"] for _, call in calls], sizes, reduction)
            if options.get("batch_size") is not None:
                options["batch_size"] = sum(sizes)
            log(name, **options)

    def extras(self) -> dict[str, Any]:
        merged = {}
        for key in dict.fromkeys(key for output in self.outputs for key in output.extras):
            having = [output for output in self.outputs if key in output.extras]
            merged[key] = self._member(f"output {key}", [r.extras[key] for r in having], [r.samples for r in having])
        return merged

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
        """Anything else, such as a torchmetrics Metric, which has seen every micro-batch, is passed on as it is."""
        if not all(map(_is_number, values)):
            return values[-1]
        if name in self.losses and self.loss is not None:
            merged = self.loss
        else:
            stacked = torch.stack([torch.as_tensor(_detached(value)).reshape(()).float() for value in values])
            if name in self.summed or reduction in _REDUCTIONS:
                merged = _REDUCTIONS["sum" if name in self.summed else reduction](stacked)
            else:  # a micro-batch without targets outputs NaN
                weights = stacked.new_tensor(sizes) * ~stacked.isnan()
                merged = (stacked.nan_to_num(0.0) * weights).sum() / weights.sum()
        if torch.is_tensor(values[-1]):
            is_whole = not values[-1].is_floating_point() and name in self.summed
            return merged.round().to(values[-1].dtype) if is_whole else merged
        return values[-1] if len(set(values)) == 1 and name not in self.summed else float(merged)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1)


def _detached(value: Any) -> Any:
    return value.detach() if torch.is_tensor(value) else value
