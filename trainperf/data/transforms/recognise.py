"""Read torchvision's transforms, of either version, as operations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf.data.transforms import operations as ops
from trainperf.data.transforms.colours import ColorJitter, Grayscale
from trainperf.data.transforms.operations import Operation, Pipeline


class Form(StrEnum):
    """What a step is given, or returns."""

    PILLOW = "a Pillow image"
    ARRAY = "a uint8 array"
    BYTES = "a uint8 tensor"
    FLOATS = "a float32 tensor"


@dataclass
class Recognised:
    """The first `count` steps of a list as a pipeline, and the form of their result."""

    form: Form
    is_tv_image: bool = False
    count: int = 0
    pipeline: Pipeline = field(default_factory=lambda: Pipeline(()))


def torchvision_name(step: Any) -> str | None:
    """The name of a transform of torchvision's own, unless a subclass, a hook or a patch may have changed it."""
    kind = type(step)
    if not kind.__module__.startswith("torchvision.transforms.") or "forward" in getattr(step, "__dict__", ()):
        return None
    return None if isinstance(step, nn.Module) and any(torch_internals.forward_hooks_of(step)) else kind.__name__


def steps_of(transform: Any) -> list[Any]:
    """What a Compose or a Sequential calls in turn, however they are nested. Anything else is one step."""
    if torchvision_name(transform) == "Compose":
        return [step for member in transform.transforms for step in steps_of(member)]
    if type(transform) is nn.Sequential and not any(torch_internals.forward_hooks_of(transform)):
        return [step for member in transform for step in steps_of(member)]
    return [transform]


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def recognise(steps: Sequence[Any], form: Form, is_tv_image: bool = False) -> Recognised:
    """As many of the steps as are known, from the first on."""
    so_far = Recognised(form, is_tv_image)
    for step in steps:
        name = torchvision_name(step)
        try:
            longer = name and (_converted(so_far, name, step) or _extended(so_far, name, step))
        except (AttributeError, TypeError, ValueError):  # an argument of a kind that is not covered
            longer = None
        if not longer:
            break
        so_far = replace(longer, count=so_far.count + 1)
    return so_far


def _converted(so_far: Recognised, name: str, step: Any) -> Recognised | None:
    form, operations = so_far.form, so_far.pipeline.operations
    is_tensor = form in (Form.BYTES, Form.FLOATS)

    def as_floats(conversion: ops.Normalize) -> Recognised:
        return replace(so_far, form=Form.FLOATS, pipeline=Pipeline(operations, (conversion,)))

    match name:
        case "ToTensor" if not is_tensor and torch.get_default_dtype() == torch.float32:
            return as_floats(ops.TO_UNIT_RANGE)
        case "PILToTensor" if form is Form.PILLOW:
            return replace(so_far, form=Form.BYTES)
        case "ToImage":
            return replace(so_far, form=form if is_tensor else Form.BYTES, is_tv_image=True)
        case "ToPureTensor":
            return replace(so_far, is_tv_image=False)
        case "ToPILImage" if form in (Form.ARRAY, Form.BYTES) and step.mode is None:
            return replace(so_far, form=Form.PILLOW, is_tv_image=False)
        case "ToDtype" | "ConvertImageDtype" if form is Form.BYTES and step.dtype == torch.float32:
            return as_floats(ops.TO_UNIT_RANGE if getattr(step, "scale", True) else ops.Normalize((1.0,), (0.0,)))
        case "ToDtype" if is_tensor and step.dtype == (torch.uint8 if form is Form.BYTES else torch.float32):
            return so_far
        case "Identity":
            return so_far
    return None


def _extended(so_far: Recognised, name: str, step: Any) -> Recognised | None:
    form, operations, finishing = so_far.form, so_far.pipeline.operations, so_far.pipeline.finishing
    added = None if form is Form.ARRAY else _operations(name, step, form)
    if added is None:
        return None
    last = added[-1]
    if isinstance(last, ops.Normalize) and finishing and isinstance(finishing[-1], ops.Normalize):
        finishing = (*finishing[:-1], finishing[-1].then(last))
    elif isinstance(last, ops.Normalize | ops.RandomErasing) and form is Form.FLOATS:
        finishing = (*finishing, last)
    elif all(_may_go_before(operation, finishing) for operation in added):
        operations = (*operations, *added)
    else:
        return None
    return replace(so_far, pipeline=Pipeline(operations, finishing))


def _may_go_before(operation: Operation, finishing: tuple[Operation, ...]) -> bool:
    """Whether an operation on floats gives the same if it is done earlier, in uint8."""
    if not finishing:
        return True
    if len(finishing) > 1 or not isinstance(finishing[0], ops.Normalize):
        return False
    keeps_zero = not any(finishing[0].shift)
    match operation:
        case ops.Flip():
            return True
        case ops.Resampling():
            return operation.mode == "bilinear"  # bicubic overshoots, which uint8 would clip
        case ops.RandomCrop() if not operation.pads_if_needed:
            return True
        case ops.Pad() if operation.mode != "constant":
            return True
        case ops.Crop() | ops.Pad():
            return keeps_zero and operation.fill == 0
    return False


def _operations(name: str, step: Any, form: Form) -> list[Operation] | None:
    on_pillow = form is Form.PILLOW
    match name:
        case "Resize":
            size = (step.size,) if isinstance(step.size, int) else tuple(step.size)
            return [ops.Resize(*_filter(step, form), int(size[0]) if len(size) == 1 else _pair(size), step.max_size)]
        case "RandomResizedCrop":
            return [ops.RandomResizedCrop(*_filter(step, form), _pair(step.size), *_area_and_ratio(step))]
        case "CenterCrop":
            return [ops.CenterCrop(_pair(step.size), 0)]
        case "RandomCrop" if step.padding_mode == "constant" or not step.pad_if_needed:
            is_first_version = ".v2" not in type(step).__module__
            crop = ops.RandomCrop(_pair(step.size), _fill(step, form), step.pad_if_needed, is_first_version)
            if step.padding is None:
                return [crop]
            if is_first_version:
                return [_pad(step.padding, step, form), crop]
            left, right, top, bottom = step.padding
            return [_pad((left, top, right, bottom), step, form), crop]
        case "Pad":
            return [_pad(step.padding, step, form)]
        case "RandomHorizontalFlip" | "RandomVerticalFlip":
            return [ops.Flip(name == "RandomVerticalFlip", float(step.p))]
        case "Grayscale":
            return [Grayscale(step.num_output_channels)]
        case "RandomGrayscale":
            return [Grayscale(None, float(step.p))]
        case "ColorJitter":
            return [ColorJitter(_ranges(step), on_pillow)]
        case "RandomApply" if [torchvision_name(inner) for inner in step.transforms] == ["ColorJitter"]:
            return [ColorJitter(_ranges(step.transforms[0]), on_pillow, float(step.p))]
        case "RandomErasing" if not on_pillow:
            values = [step.value] if isinstance(step.value, int | float) else step.value
            return [ops.RandomErasing(float(step.p), *_area_and_ratio(step), tuple(map(float, values)))]
        case "Normalize" if form is Form.FLOATS:
            mean, std = _per_channel(step.mean), _per_channel(step.std)
            return [ops.Normalize.by(mean, std)] if all(std) else None
    return None


def _pair(size: Any) -> tuple[int, int]:
    height, width = size
    return int(height), int(width)


def _per_channel(values: Any) -> tuple[float, ...]:
    """Raises TypeError for values of more than one dimension."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    return tuple(map(float, listed)) if isinstance(listed, Sequence) else (float(listed),)


def _area_and_ratio(step: Any) -> tuple[ops.Range, ops.Range]:
    return (float(step.scale[0]), float(step.scale[1])), (float(step.ratio[0]), float(step.ratio[1]))


def _ranges(step: Any) -> tuple[ops.Range | None, ...]:
    given = step.brightness, step.contrast, step.saturation, step.hue
    return tuple(limits and (float(limits[0]), float(limits[1])) for limits in given)


def _filter(step: Any, form: Form) -> tuple[str, bool]:
    """Pillow always antialiases. `nearest` is left out: the libraries pick other pixels, and masks use it."""
    mode = getattr(step.interpolation, "value", step.interpolation)
    mode = {2: "bilinear", 3: "bicubic"}.get(mode, mode)
    if mode not in ("bilinear", "bicubic"):
        raise ValueError(mode)
    return mode, form is Form.PILLOW or bool(step.antialias)


def _fill(step: Any, form: Form) -> float:
    values = set(step.fill) if isinstance(step.fill, tuple | list) else {step.fill}
    (value,) = values
    return float(value) if form is Form.FLOATS else int(value)


def _pad(padding: Any, step: Any, form: Form) -> ops.Pad:
    given = [padding] if isinstance(padding, int) else list(padding)
    left, top, right, bottom = given * (4 // len(given))
    if min(given) < 0:
        raise ValueError(padding)
    return ops.Pad((left, top, right, bottom), _fill(step, form), step.padding_mode)
