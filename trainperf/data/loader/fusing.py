"""Read a batch with the data set's own `__getitem__`, and run its torchvision pipelines the fast way.

A stand-in draws the parameters where the transform would have run, and returns a placeholder. The pixels of all the
placeholders are then made together. Where that cannot be, it makes them at once.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms.functional import to_pil_image

from trainperf._utils.torch_internals import collate_with
from trainperf.data.loader.slots import Placeholder, Touched
from trainperf.data.structures import mapped
from trainperf.data.transforms.draws import BulkDraws, Draws
from trainperf.data.transforms.operations import Resampling, Size
from trainperf.data.transforms.pictures import Jpeg
from trainperf.data.transforms.recognise import Form, Recognised, recognise
from trainperf.data.transforms.render import Source, Work, render
from trainperf.data.transforms.unread import UnreadImage, is_plain_image, jpeg_of

_TENSOR_FORMS = {torch.uint8: Form.BYTES, torch.float32: Form.FLOATS}


@dataclass(frozen=True)
class Manner:
    """How much of the fast way a data set allows."""

    defers: bool = True  # it leaves a transform's result alone, so a placeholder will do
    draws_in_bulk: bool = True  # nothing else in it draws from torch's generator
    shrinks: bool = True  # its JPEGs are smooth enough to shrink as they are decoded


class Pending(Placeholder):
    __slots__ = ("known", "parameters", "size", "source", "value")

    def __init__(self, touches: list[bool], known: Recognised, source: Source, drawn: tuple[list[Any], Size]) -> None:
        self.touches, self.known, self.source = touches, known, source
        self.parameters, self.size = drawn
        self.value: Any = None


@dataclass
class Fusing:
    """For one batch, so that a change to a transform counts from the next."""

    manner: Manner
    touches: list[bool] = field(default_factory=list)
    pending: list[Pending] = field(default_factory=list)
    fused: dict[int, Any] = field(default_factory=dict)  # the steps that were, by their ids

    def __post_init__(self) -> None:
        self.draws = BulkDraws() if self.manner.draws_in_bulk else Draws()

    def runner(self, steps: Sequence[Any], original: Callable[..., Any]) -> Callable[..., Any]:
        """What takes the place of `original`, which calls these steps in turn."""

        @functools.cache
        def known_at(position: int, form: Form, is_tv_image: bool) -> tuple[Recognised, Sequence[Any], bool]:
            """With the steps that are known, and whether a placeholder will do for their result."""
            known = recognise(steps[position:], form, is_tv_image)
            is_last = position + known.count == len(steps)
            defers = is_last and self.manner.defers and known.form in (Form.BYTES, Form.FLOATS)
            return known, steps[position : position + known.count], defers

        def run(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:  # such as an image with its boxes
                return original(*args, **kwargs)
            value, position = args[0], 0
            if type(value) is Pending:
                value = _values([value])[0]
            while position < len(steps):
                form = _form_of(value)
                found = form and known_at(position, form, type(value) is tv_tensors.Image)
                if found and found[0].count:
                    value, position = self._run(*found, value), position + found[0].count
                else:
                    value, position = steps[position](value), position + 1
            return value

        return run

    def _run(self, known: Recognised, steps: Sequence[Any], defers: bool, image: Any) -> Any:
        if not defers and not _gains_at_once(known, image):
            for step in steps:
                image = step(image)
            return image
        source = _source_of(image)
        if type(source) is Jpeg:
            source = Jpeg(source.data, source.size, self.manner.shrinks)
        size: Any = source.shape[:2] if type(source) is np.ndarray else source.size
        pending = Pending(self.touches, known, source, known.pipeline.draw(size, self.draws))
        if id(steps[0]) not in self.fused:
            self.fused |= {id(step): step for step in steps}
        if defers:
            self.pending.append(pending)
            return pending
        (value,) = _values([pending])
        if known.form is Form.PILLOW:
            value = to_pil_image(value)
            value.info = dict(getattr(image, "info", {}))
        return value

    def collate(self, samples: list[Any], join: Callable[[Work], Any]) -> Any:
        """As `default_collate`. `join` makes what stands for a column of images."""

        def images(column: list[Any]) -> Any:
            if all(type(member) is Pending for member in column) and len(groups := _groups(column)) == 1:
                return join(_work(groups[0]))
            _values([member for member in column if type(member) is Pending])
            return default_collate([member.value if type(member) is Pending else member for member in column])

        return collate_with(samples, {Pending: images, torch.Tensor: images})

    def filled_in(self, samples: Any) -> Any:
        """The samples with real images, for a collate function of the user's own."""
        unplaced = {id(pending) for pending in self.pending if pending.value is None}
        _values(self.pending)

        def place(pending: Pending) -> Any:
            unplaced.discard(id(pending))
            return pending.value

        samples = mapped(samples, Pending, place)
        if unplaced:  # they are inside an object of the user's own
            self.touches.append(True)
            raise Touched
        return samples


def _form_of(value: Any) -> Form | None:
    kind = type(value)
    if issubclass(kind, Image.Image):
        return Form.PILLOW if value.mode in ("RGB", "L") else None
    if kind is torch.Tensor or kind is tv_tensors.Image:
        is_image = value.dim() == 3 and value.is_cpu and value.layout == torch.strided and not value.requires_grad
        return _TENSOR_FORMS.get(value.dtype) if is_image else None
    return Form.ARRAY if is_plain_image(value) else None


def _source_of(image: Any) -> Source:
    """Never the user's own memory, which may be reused before the batch is made."""
    if type(image) is UnreadImage and image.source is not None:
        return image.source
    if isinstance(image, torch.Tensor):
        return image.numpy().copy().transpose(1, 2, 0)
    return jpeg_of(image) or np.array(image)


def _gains_at_once(known: Recognised, image: Any) -> bool:
    """One image by itself gains from a shorter decoding, and from a single pass over its floats."""
    operations = known.pipeline.operations
    if operations and isinstance(operations[0], Resampling) and isinstance(image, Image.Image):
        return True
    return bool(known.pipeline.finishing) and _form_of(image) is not Form.FLOATS


def _groups(pendings: list[Pending]) -> list[list[Pending]]:
    """Those that can be made as one batch."""
    if len({(id(pending.known), pending.size) for pending in pendings}) == 1:
        return [pendings]
    groups: dict[Any, list[Pending]] = {}
    pipelines: dict[int, int] = {}  # by identity first, since hashing a pipeline is slow
    numbers: dict[Any, int] = {}
    for pending in pendings:
        known = pending.known
        if id(known) not in pipelines:
            pipelines[id(known)] = numbers.setdefault(known.pipeline, len(numbers))
        groups.setdefault((pipelines[id(known)], pending.size), []).append(pending)
    return list(groups.values())


def _work(group: list[Pending]) -> Work:
    sources, parameters = [pending.source for pending in group], [pending.parameters for pending in group]
    return Work(group[0].known.pipeline, sources, parameters, group[0].size)


def _values(pendings: list[Pending]) -> list[Any]:
    for group in _groups([pending for pending in pendings if pending.value is None]):
        for pending, image in zip(group, render(_work(group)).finish(), strict=True):
            pending.value = tv_tensors.Image(image) if pending.known.is_tv_image else image
    return [pending.value for pending in pendings]
