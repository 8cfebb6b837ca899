import random
import threading

import numpy as np
import pytest
import torch

from trainperf._utils.fingerprint import digest, file_stamp, fingerprint


def test_digests_keep_their_values():
    assert digest({"b": [1, None], "a": "x"}) == digest(b'{"a": "x", "b": [1, null]}')
    assert digest(b"abc") == "ba7816bf8f01cfea"


@pytest.mark.parametrize("seed", range(20))
def test_a_tensor_counts_by_its_values_and_not_by_its_strides(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 4) for _ in range(rng.randint(2, 4))]
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
    tensor = torch.randint(2, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    strided = torch.stack([tensor, tensor], -1)[..., 0]
    changed = tensor.clone()
    position = rng.randrange(tensor.numel())
    changed.view(-1)[position] = not changed.view(-1)[position]
    assert fingerprint({"x": tensor}) == fingerprint({"x": strided})
    assert len({fingerprint(value) for value in (tensor, changed, tensor.flatten(), tensor.to(torch.complex128))}) == 4


def test_unusual_values_are_told_apart():
    eye = torch.eye(2)
    values = [eye, eye.to_sparse(), (2 * eye).to_sparse(), eye[:0], eye[0, 0], eye.numpy(), np.array(["a"], object)]
    values += [lambda x: x + 1, lambda x: x + 2, np.sum, int, {"a", "b"}, threading.Lock()]
    assert len(set(map(fingerprint, values))) == len(values)
    assert fingerprint(eye.to_sparse()) == fingerprint(eye.to_sparse())


def test_a_function_counts_by_its_code_and_a_summary_replaces_an_object():
    first = lambda x: x + 1  # noqa: E731
    assert fingerprint(first) == fingerprint(lambda x: x + 1)

    def ignore_generators(value):
        return "generator" if isinstance(value, random.Random) else None

    assert fingerprint([random.Random(0)]) != fingerprint([random.Random(1)])
    assert fingerprint([random.Random(0)], ignore_generators) == fingerprint([random.Random(1)], ignore_generators)


def test_a_stamp_changes_with_the_file(tmp_path):
    missing = file_stamp(tmp_path / "file")
    (tmp_path / "file").write_text("abc")
    assert missing == (-1, -1) and file_stamp(tmp_path / "file")[0] == 3
