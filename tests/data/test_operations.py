"""Each operation against torchvision's own, of both versions, under one seed."""

import importlib.util
import io

import numpy as np
import pytest
import torch
from helpers import photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from trainperf.data.transforms.dali_backend import DaliBackend, dali_inputs
from trainperf.data.transforms.draws import Draws
from trainperf.data.transforms.jpeg import Jpeg, decode_jpeg
from trainperf.data.transforms.parse import ImageType, parse_steps
from trainperf.data.transforms.torch_backend import TransformJob, run_job

needs_dali = pytest.mark.skipif(not importlib.util.find_spec("nvidia.dali"), reason="needs DALI")
BICUBIC = v1.InterpolationMode.BICUBIC
STEPS = {
    "shorter side": lambda t: [t.Resize(20)],
    "longest side": lambda t: [t.Resize(40, max_size=44)],
    "enlarged": lambda t: [t.Resize((70, 90), BICUBIC)],
    "centre": lambda t: [t.CenterCrop((20, 31))],
    "centre, padded": lambda t: [t.CenterCrop((50, 31))],
    "crop": lambda t: [t.RandomCrop(24)],
    "crop of the whole height": lambda t: [t.RandomCrop((45, 30))],
    "padded crop": lambda t: [t.RandomCrop(40, padding=(1, 2, 3, 4), fill=7)],
    "reflected crop": lambda t: [t.RandomCrop(40, padding=4, padding_mode="reflect")],
    "crop if needed": lambda t: [t.RandomCrop(52, pad_if_needed=True)],
    "resized crop": lambda t: [t.RandomResizedCrop(16)],
    "no crop fits": lambda t: [t.RandomResizedCrop(16, (0.9, 1), (3, 4))],
    "flips first": lambda t: [t.RandomHorizontalFlip(), t.RandomVerticalFlip(0.7), t.Resize(30), t.RandomCrop(20)],
    "flip, then a box": lambda t: [t.RandomHorizontalFlip(), t.RandomResizedCrop(20), t.Pad(2), t.RandomCrop(20)],
    "edge": lambda t: [t.Pad((3, 1), padding_mode="edge")],
    "symmetric": lambda t: [t.Pad(3, padding_mode="symmetric")],
    "jitter": lambda t: [t.ColorJitter(0.4, 0.4, 0.4, 0.1)],
    "some jitter": lambda t: [t.RandomApply([t.ColorJitter(0.4, hue=0.2)], 0.6), t.RandomGrayscale(0.5)],
    "grey": lambda t: [t.Grayscale()],
    "grey thrice": lambda t: [t.Grayscale(3)],
}


def to_floats(t):
    return [t.ToTensor()] if t is v1 else [t.ToImage(), t.ToDtype(torch.float32, scale=True)]


def errors(steps, images, sources=None, back_end=run_job, exact=True):
    """The mean error of each image, in 255ths. The generator must end where torchvision leaves it."""
    torch.manual_seed(0)
    expected, end = torch.stack([v1.Compose(steps)(image) for image in images]), torch.get_rng_state()
    known = parse_steps(steps, ImageType.PILLOW)
    assert known.count == len(steps)
    torch.manual_seed(0)
    draws = Draws()
    parameters, sizes = zip(*(known.pipeline.make_params(image.size[::-1], draws) for image in images), strict=True)
    assert torch.equal(torch.get_rng_state(), end)
    pipeline = known.pipeline if exact else known.pipeline.approximate()
    work = TransformJob(pipeline, sources or [np.array(image) for image in images], parameters, sizes[0])
    got = back_end(work).finish()
    assert got.shape == expected.shape and got.dtype == expected.dtype and got.is_contiguous()
    return 255 * (got - expected).abs().mean((1, 2, 3))


def jpeg(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90, **options)
    return Jpeg(file.getvalue(), image.size[::-1])


def opened(files):
    return [Image.open(io.BytesIO(file.data)).convert("RGB") for file in files]


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", STEPS)
def test_operations_agree_to_the_bit_by_the_batch_and_one_by_one(name, version):
    steps = [*STEPS[name](version), *to_floats(version)]
    colour, files = [photo(i) for i in range(6)], [jpeg(photo(i)) for i in range(6)]
    assert not errors(steps, colour).any()
    assert not errors(steps, [image.convert("L") for image in colour]).any()
    assert not errors(steps, opened(files), files).any()
    assert errors(steps, opened(files), files, exact=False).max() <= 1


@needs_dali
def test_dali_carries_out_the_same_operations():
    files, dali = [jpeg(photo(i), subsampling=0) for i in range(4)], DaliBackend(torch.device("cpu"), 1)
    for name, make in STEPS.items():
        for sources in (files, None):
            steps = [*make(v1), v1.ToTensor()]
            found = errors(steps, opened(files), sources, lambda work: dali.run(dali_inputs(work)), exact=False)
            is_exact = sources is None and not any("Resize" in type(step).__name__ for step in steps)
            assert found.mean() <= (0 if is_exact else 1), name


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_operations_on_floats(version):
    t, images = version, [photo(i) for i in range(8)]
    normalise = t.Normalize((0.5, 0.4, 0.3), (1.0, 2.0, 3.0))
    after = [t.RandomCrop(28, 2), normalise, t.RandomHorizontalFlip(), t.RandomErasing(0.7, value=0.3)]
    assert not errors([*to_floats(t), *after, normalise], images).any()
    in_bytes = [t.PILToTensor(), t.RandomErasing(1), t.ConvertImageDtype(torch.float32)]
    assert not errors(in_bytes, images).any()


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), v1.Normalize(0.5, 0.5), v1.Pad(2)],  # zero is no longer black
        [v1.ToTensor(), v1.Resize(8)],  # in uint8, a mask's small objects would be rounded away
        [v1.PILToTensor(), v1.ColorJitter(0.3)],
        [v1.ToTensor(), v1.RandomErasing(), v1.RandomHorizontalFlip()],
        [v1.ToTensor(), v1.RandomErasing(value="random")],
        [v2.ToImage(), v2.RandomErasing(value="random")],
        [v1.Resize(8, v1.InterpolationMode.NEAREST)],
        [v1.Pad(1, fill=(1, 2, 3))],
        [type("Resize", (v1.Resize,), {"__module__": "project"})(8)],
    ],
    ids=lambda steps: repr(steps[-1])[:20],
)
def test_what_would_differ_is_not_recognised(steps):
    assert parse_steps(steps, ImageType.PILLOW).count == len(steps) - 1


@pytest.mark.parametrize(
    "step", [v1.Resize(40), v1.RandomResizedCrop(32), v1.RandomResizedCrop(32, interpolation=BICUBIC)]
)
def test_a_jpeg_that_shrinks_as_it_is_decoded(step):
    files = [jpeg(photo(i, 501, 375)) for i in range(6)]
    assert errors([step, v1.ToTensor()], opened(files), files, exact=False).max() <= 2
    assert not errors([step, v1.ToTensor()], opened(files), files).any()


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}], ids=str
)
def test_the_rows_below_a_crop_are_skipped_and_the_others_are_pillows(options):
    file = jpeg(photo(0, 90, 200), **options)
    pixels = decode_jpeg(file.data, rows=50)
    assert np.array_equal(pixels[:50], np.array(opened([file])[0])[:50])
    assert len(pixels) < 100 or "progressive" in options
    with pytest.raises(OSError, match="truncated"):
        decode_jpeg(file.data[:-300], rows=50)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(1, 50_000), st.integers(1, 50_000))
def test_the_numbers_are_torchs_own(seed, first, second):
    torch.manual_seed(seed)
    expected = [int(torch.randint(limit, (1,))) for limit in (first, first, second)], float(torch.rand(1))
    end, draws = torch.get_rng_state(), Draws()
    torch.manual_seed(seed)
    assert ([draws.randint(first), *draws.randint_pair(first, second)], draws.rand()) == expected
    assert torch.equal(torch.get_rng_state(), end)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 2**31))
def test_boxes_are_torchvisions_for_any_size(height, width, seed):
    crop = v1.RandomResizedCrop(8)
    (operation,) = parse_steps([crop], ImageType.PILLOW).pipeline.operations
    torch.manual_seed(seed)
    expected = [crop.get_params(torch.empty(1, height, width), crop.scale, crop.ratio) for _ in range(5)]
    torch.manual_seed(seed)
    draws = Draws()
    assert [operation.make_params((height, width), draws)[0][0] for _ in range(5)] == expected


@needs_dali
@pytest.mark.gpu
@pytest.mark.parametrize("name", STEPS)
def test_on_the_gpu(name):
    class OnCpu:
        def __init__(self, work):
            self.unfinished = DaliBackend(torch.device("cuda", 0), 1).run(dali_inputs(work))

        def finish(self):
            return self.unfinished.finish(torch.device("cuda", 0)).cpu()

    files = [jpeg(photo(i), subsampling=0) for i in range(4)]
    assert errors([*STEPS[name](v1), v1.ToTensor()], opened(files), files, OnCpu, exact=False).mean() <= 2
