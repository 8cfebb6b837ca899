"""Run a pipeline with DALI: decoding, resizing, crops and flips. torch does the rest, on the same device.

DALI's own readers and random operators would choose other files, orders and crops, so it is handed both the images
and their parameters.
"""

import functools
import gc
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from trainperf._utils import machine
from trainperf._utils.optional import Image, np
from trainperf.data.transforms import operations as ops
from trainperf.data.transforms.jpeg import ImageSource
from trainperf.data.transforms.operations import Box, Size
from trainperf.data.transforms.torch_backend import ImageInput, RawBatch, TransformJob, apply_from
from trainperf.errors import TrainperfError, Unsupported

_GEOMETRY = ("corner", "box", "size", "window_corner", "window", "horizontal", "vertical")


def require_dali() -> None:
    try:
        import nvidia.dali  # noqa: F401
    except ImportError:
        raise Unsupported("loader=dali needs DALI (Linux only). Install trainperf's `dali` extra.") from None


def default_threads(device: torch.device, local_ranks: int) -> int:
    cores = max(1, machine.cores() // local_ranks)
    return min(cores, max(2, cores // 4)) if device.type == "cpu" else min(4, max(1, cores - 1))


class GraphSpec(NamedTuple):
    """What is fixed in a DALI pipeline."""

    decodes: bool
    dtype: str = "uint8"
    mode: str = "bilinear"
    antialias: bool = True
    fill: float = 0


@dataclass
class DaliInputs:
    """A job in the form that DALI takes. DALI runs the first `count` operations."""

    job: TransformJob
    spec: GraphSpec
    count: int
    arrays: dict[str, Any]


def dali_inputs(job: TransformJob) -> DaliInputs:
    """This reads the files, and may run on any thread."""
    operations = _dali_operations(job.pipeline.operations)
    rows = [_geometry(operations, drawn, _size(s)) for s, drawn in zip(job.sources, job.parameters, strict=True)]
    files = [source.encoded() if isinstance(source, ImageSource) else None for source in job.sources]
    if decodes := any(file is not None for file in files):
        images = [_as_bmp(source) if file is None else file for file, source in zip(files, job.sources, strict=True)]
    else:
        images = [_region(source, row[0] + row[1], row[2]) for source, row in zip(job.sources, rows, strict=True)]
    arrays: dict[str, Any] = {
        name: np.array(column, np.float32 if name == "size" else np.int32)
        for name, column in zip(_GEOMETRY, zip(*rows, strict=True), strict=True)
        if decodes or name not in ("corner", "box")
    }
    spec = GraphSpec(decodes, images[0].dtype.name)
    for operation in operations:
        if isinstance(operation, ops.Resampling):
            spec = spec._replace(mode=operation.mode, antialias=operation.antialias)
        elif isinstance(operation, ops.Crop | ops.Pad):
            spec = spec._replace(fill=operation.fill)
    return DaliInputs(job, spec, len(operations), arrays | {"images": images})


def _dali_operations(operations: Sequence[ops.Operation]) -> Sequence[ops.Operation]:
    """The leading operations that amount to one resize, then one crop or padding, and flips."""
    earlier: list[Any] = []
    for count, operation in enumerate(operations):
        if isinstance(operation, ops.Flip):
            continue
        is_window = isinstance(operation, ops.Crop) or (isinstance(operation, ops.Pad) and operation.mode == "constant")
        if is_window:
            fill = operation.fill  # type: ignore[attr-defined]
            fits = all(isinstance(o, ops.Resampling) or (isinstance(o, ops.Pad) and o.fill == fill) for o in earlier)
        else:
            fits = isinstance(operation, ops.Resampling) and not earlier
        if not fits:
            return operations[:count]
        earlier.append(operation)
    return operations


def _geometry(operations: Sequence[ops.Operation], parameters: Sequence[Any], size: Size) -> tuple[Any, ...]:
    """One image's values for `_GEOMETRY`. The flips come last, so what follows a flip is mirrored."""
    box: Box = (0, 0, *size)
    window: Box = box
    horizontal = vertical = False

    def within_window(top: int, left: int, height: int, width: int) -> Box:
        top = window[2] - top - height if vertical else top
        left = window[3] - left - width if horizontal else left
        return window[0] + top, window[1] + left, height, width

    for operation, drawn in zip(operations, parameters, strict=False):
        if isinstance(operation, ops.Flip):
            horizontal ^= drawn and not operation.vertical
            vertical ^= drawn and operation.vertical
        elif isinstance(operation, ops.Resampling):
            box, size = within_window(*drawn[0]), drawn[1]
            window = (0, 0, size[0], size[1])
        elif isinstance(operation, ops.Crop):
            window = within_window(drawn[0], drawn[1], *operation.size)
        elif isinstance(operation, ops.Pad):
            left, top, right, bottom = operation.sides
            window = within_window(-top, -left, window[2] + top + bottom, window[3] + left + right)
    return box[:2], box[2:], size, window[:2], window[2:], horizontal, vertical


def _size(source: ImageInput) -> Size:
    return source.size if isinstance(source, ImageSource) else (source.shape[0], source.shape[1])


def _region(source: ImageInput, box: Box, output_size: Size | None) -> np.ndarray:
    if isinstance(source, ImageSource):
        pixels = source.read_region(box, output_size)
    else:
        top, left, height, width = box
        pixels = source[top : top + height, left : left + width]
    return np.ascontiguousarray(np.atleast_3d(pixels))


def _as_bmp(source: ImageInput) -> np.ndarray:
    """For an image among files that DALI decodes. BMP carries Pillow's pixels at no cost."""
    buffer = io.BytesIO()
    Image.fromarray(_region(source, (0, 0, *_size(source)), None)).save(buffer, "BMP")
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def define_pipeline(spec: GraphSpec, gpu: bool, exif_transpose: bool, **options: Any) -> Any:
    from nvidia.dali import fn, pipeline_def, types

    def source(name: str, **more: Any) -> Any:
        return fn.external_source(name=name, **more)

    @pipeline_def
    def definition() -> Any:
        if spec.decodes:
            images = fn.decoders.image_slice(
                source("images"),
                source("corner"),
                source("box"),
                axis_names="HW",
                device="mixed" if gpu else "cpu",
                jpeg_fancy_upsampling=True,
                adjust_orientation=exif_transpose,
            )
        else:
            images = source("images", layout="HWC")
            images = images.gpu() if gpu else images
        interpolation = types.INTERP_CUBIC if spec.mode == "bicubic" else types.INTERP_LINEAR
        images = fn.resize(images, size=source("size"), interp_type=interpolation, antialias=spec.antialias)
        window = {"start": source("window_corner"), "shape": source("window"), "axis_names": "HW"}
        images = fn.slice(images, **window, out_of_bounds_policy="pad", fill_values=float(spec.fill))
        return fn.flip(images, horizontal=source("horizontal"), vertical=source("vertical"))

    # Each run is given its inputs, so DALI itself queues nothing. The caller runs it ahead, on a thread.
    return definition(prefetch_queue_depth=1, exec_dynamic=True, **options)


@functools.cache
def _guard_forks() -> None:
    """A forked loader worker has none of a pipeline's threads, and crashes if it collects one as garbage."""
    os.register_at_fork(after_in_child=gc.freeze)


@dataclass
class DaliBackend:
    """`exif_transpose` applies EXIF rotation, which Pillow does only when it is asked to."""

    device: torch.device
    threads: int
    exif_transpose: bool = False
    _pipelines: dict[GraphSpec, tuple[Any, int]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipelines": {}}

    def run(self, inputs: DaliInputs) -> RawBatch:
        job = inputs.job
        # Taken out of the dict while it runs: a pipeline that fails cannot be reused, and threads must not share one.
        pipeline, capacity = self._pipelines.pop(inputs.spec, (None, 0))
        if capacity < len(job.sources):
            pipeline, capacity = self._build(inputs.spec, len(job.sources) + 1), len(job.sources) + 1
        try:
            stream = [torch.cuda.current_stream(self.device).cuda_stream] if self.device.type == "cuda" else []
            (output,) = pipeline.run(*stream, **inputs.arrays)
        except RuntimeError as error:
            raise TrainperfError(f"DALI failed: {' '.join(str(error).split())[:400]} Try loader=torch.") from error
        self._pipelines[inputs.spec] = pipeline, capacity
        if output.is_dense_tensor():
            images = apply_from(inputs.count, torch.from_dlpack(output.as_tensor()).permute(0, 3, 1, 2), job)
        else:  # the sizes differ until an operation that DALI does not cover
            singles = (torch.from_dlpack(output[i])[None].permute(0, 3, 1, 2) for i in range(len(job.sources)))
            pairs = zip(singles, job.parameters, strict=True)
            images = torch.cat([apply_from(inputs.count, one, replace(job, parameters=[p])) for one, p in pairs])
        return RawBatch.of(images, job)

    def _build(self, spec: GraphSpec, capacity: int) -> Any:
        _guard_forks()
        gpu = self.device.type == "cuda"
        device_id = (self.device.index or 0) if gpu else None
        pipeline = define_pipeline(
            spec, gpu, self.exif_transpose, batch_size=capacity, num_threads=self.threads, device_id=device_id, seed=0
        )
        pipeline.build()
        return pipeline
