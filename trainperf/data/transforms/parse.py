"""Translate torchvision's transforms, v1 or v2, into operations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf.data.transforms import operations as ops
from trainperf.data.transforms.color import ColorJitter, Grayscale
from trainperf.data.transforms.operations import Operation, Pipeline

# How uint8 becomes float32: in v1, in v2, and in v2 without `scale`.
_DIVIDED = ops.Elementwise("div_", (255.0,))
_MULTIPLIED = ops.Elementwise("mul_", (1 / 255,))
_UNSCALED = ops.Elementwise("mul_", (1.0,))


class ImageType(StrEnum):
    """What a step takes or returns."""

    PILLOW = "Pillow image"
    ARRAY = "uint8 array"
    UINT8 = "uint8 tensor"
    FLOAT32 = "float32 tensor"


@dataclass
class ParsedSteps:
    """The first `count` steps of a list as a pipeline, and the type of their result."""

    image_type: ImageType
    is_tv_image: bool = False
    count: int = 0
    pipeline: Pipeline = field(default_factory=lambda: Pipeline(()))


def torchvision_name(step: Any) -> str | None:
    """The class name of a torchvision transform. None if a subclass, a hook or a patch may have changed it."""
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


def watch_options(transform: Any) -> Callable[[], bool]:
    """A function that tells whether its torchvision steps are still as they are now. Cheap enough for every sample."""

    def parts(step: Any) -> Iterator[Any]:
        if torchvision_name(step) or type(step) is nn.Sequential:
            yield step
            for member in step if type(step) is nn.Sequential else getattr(step, "transforms", ()):
                yield from parts(member)

    def copied(value: Any) -> Any:
        return value.copy() if isinstance(value, list | dict) and value else value

    live = [vars(part) for part in parts(transform)]
    saved = [{name: copied(value) for name, value in options.items()} for options in live]

    def is_unchanged() -> bool:
        try:
            return live == saved
        except (RuntimeError, ValueError):  # an option has become another tensor or array
            return False

    return is_unchanged


def call_steps(steps: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """As Compose calls them. Given several arguments, each step returns as many."""
    result = args if len(args) > 1 else args[0] if args else None
    for step in steps:
        result = step(*args, **kwargs)
        args = result if len(args) > 1 else (result,)
    return result


def parse_steps(steps: Sequence[Any], image_type: ImageType, is_tv_image: bool = False) -> ParsedSteps:
    """Parse steps from the first on, until one is unknown."""
    parsed = ParsedSteps(image_type, is_tv_image)
    for step in steps:
        name = torchvision_name(step)
        try:
            extended = name and (_add_conversion(parsed, name, step) or _add_operation(parsed, name, step))
        except (AttributeError, TypeError, ValueError):  # an argument of a kind that is not covered
            extended = None
        if not extended:
            break
        parsed = replace(extended, count=parsed.count + 1)
    return parsed


def _add_conversion(parsed: ParsedSteps, name: str, step: Any) -> ParsedSteps | None:
    """Add a step that only changes the type of the image. None if it is no such step."""
    image_type, operations = parsed.image_type, parsed.pipeline.operations
    is_tensor = image_type in (ImageType.UINT8, ImageType.FLOAT32)
    is_v1 = ".v2" not in type(step).__module__

    def as_floats(conversion: ops.Elementwise) -> ParsedSteps:
        return replace(parsed, image_type=ImageType.FLOAT32, pipeline=Pipeline(operations, (conversion,)))

    match name:
        case "ToTensor" if not is_tensor and torch.get_default_dtype() == torch.float32:
            return as_floats(_DIVIDED)
        case "PILToTensor" if image_type is ImageType.PILLOW:
            return replace(parsed, image_type=ImageType.UINT8)
        case "ToImage":
            return replace(parsed, image_type=image_type if is_tensor else ImageType.UINT8, is_tv_image=True)
        case "ToPureTensor":
            return replace(parsed, is_tv_image=False)
        case "ToPILImage" if image_type in (ImageType.ARRAY, ImageType.UINT8) and step.mode is None:
            return replace(parsed, image_type=ImageType.PILLOW, is_tv_image=False)
        case "ToDtype" | "ConvertImageDtype" if image_type is ImageType.UINT8 and step.dtype == torch.float32:
            return as_floats(_DIVIDED if is_v1 else _MULTIPLIED if getattr(step, "scale", True) else _UNSCALED)
        case "ToDtype" if is_tensor and step.dtype == (torch.uint8 if image_type is ImageType.UINT8 else torch.float32):
            return parsed
        case "Identity":
            return parsed
    return None


def _add_operation(parsed: ParsedSteps, name: str, step: Any) -> ParsedSteps | None:
    """Add a step that changes the pixels. None if it cannot be fused here."""
    image_type, operations, float_operations = (
        parsed.image_type,
        parsed.pipeline.operations,
        parsed.pipeline.float_operations,
    )
    added = None if image_type is ImageType.ARRAY else _operations(name, step, image_type)
    if added is None or (getattr(step, "inplace", False) and not float_operations):  # it changes the dataset's tensor
        return None
    on_floats = [operation for operation in added if isinstance(operation, ops.Elementwise | ops.RandomErasing)]
    if on_floats and image_type is ImageType.FLOAT32:
        float_operations = (*float_operations, *on_floats)
    elif all(_can_run_in_uint8(operation, float_operations) for operation in added):
        operations = (*operations, *added)
    else:
        return None
    return replace(parsed, pipeline=Pipeline(operations, float_operations))


def _can_run_in_uint8(operation: Operation, float_operations: tuple[Operation, ...]) -> bool:
    """Whether an operation on floats only moves pixels, so that it gives the same bits before the conversion."""
    if not float_operations:
        return True
    methods = [earlier.method for earlier in float_operations if isinstance(earlier, ops.Elementwise)]
    if len(methods) < len(float_operations):
        return False
    keeps_zero = "sub_" not in methods
    match operation:
        case ops.Flip():
            return True
        case ops.RandomCrop() if not operation.pad_if_needed:
            return True
        case ops.Pad() if operation.mode != "constant":
            return True
        case ops.Crop() | ops.Pad():
            return keeps_zero and operation.fill == 0
    return False


def _operations(name: str, step: Any, image_type: ImageType) -> list[Operation] | None:
    """Resizes and colours are covered on Pillow images only: the kernels for tensors round in ways of their own."""
    on_pillow = image_type is ImageType.PILLOW
    match name:
        case "Resize" if on_pillow:
            size = (step.size,) if isinstance(step.size, int) else tuple(step.size)
            target = int(size[0]) if len(size) == 1 else _pair(size)
            return [ops.Resize(_interpolation(step), True, target, step.max_size, with_pillow=True)]
        case "RandomResizedCrop" if on_pillow:
            area, ratio = _area_and_ratio(step)
            return [ops.RandomResizedCrop(_interpolation(step), True, _pair(step.size), area, ratio, with_pillow=True)]
        case "CenterCrop":
            return [ops.CenterCrop(_pair(step.size), 0)]
        case "RandomCrop" if step.padding_mode == "constant" or not step.pad_if_needed:
            is_v1 = ".v2" not in type(step).__module__
            crop = ops.RandomCrop(_pair(step.size), _fill(step, image_type), step.pad_if_needed, is_v1)
            if step.padding is None:
                return [crop]
            if is_v1:
                return [_pad(step.padding, step, image_type), crop]
            left, right, top, bottom = step.padding
            return [_pad((left, top, right, bottom), step, image_type), crop]
        case "Pad":
            return [_pad(step.padding, step, image_type)]
        case "RandomHorizontalFlip" | "RandomVerticalFlip":
            return [ops.Flip(name == "RandomVerticalFlip", float(step.p))]
        case "Grayscale" if on_pillow:
            return [Grayscale(step.num_output_channels)]
        case "RandomGrayscale" if on_pillow:
            return [Grayscale(None, float(step.p))]
        case "ColorJitter" if on_pillow:
            return [ColorJitter(_ranges(step))]
        case "RandomApply" if on_pillow and list(map(torchvision_name, step.transforms)) == ["ColorJitter"]:
            return [ColorJitter(_ranges(step.transforms[0]), float(step.p))]
        case "RandomErasing" if not on_pillow:
            values = [step.value] if isinstance(step.value, int | float) else step.value
            return [ops.RandomErasing(float(step.p), *_area_and_ratio(step), tuple(map(float, values)))]
        case "Normalize" if image_type is ImageType.FLOAT32:
            mean, std = _per_channel(step.mean), _per_channel(step.std)
            return [ops.Elementwise("sub_", mean), ops.Elementwise("div_", std)] if all(std) else None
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


def _interpolation(step: Any) -> str:
    """`nearest` is left out, as a sign of a mask: no approximation may touch it."""
    mode = getattr(step.interpolation, "value", step.interpolation)
    mode = {2: "bilinear", 3: "bicubic"}.get(mode, mode)
    if mode not in ("bilinear", "bicubic"):
        raise ValueError(mode)
    return mode


def _fill(step: Any, image_type: ImageType) -> float:
    values = set(step.fill) if isinstance(step.fill, tuple | list) else {step.fill}
    (value,) = values
    return float(value) if image_type is ImageType.FLOAT32 else int(value)


def _pad(padding: Any, step: Any, image_type: ImageType) -> ops.Pad:
    given = [padding] if isinstance(padding, int) else list(padding)
    left, top, right, bottom = given * (4 // len(given))
    if min(given) < 0:
        raise ValueError(padding)
    return ops.Pad((left, top, right, bottom), _fill(step, image_type), step.padding_mode)
