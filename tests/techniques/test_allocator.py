"""`allocator=pooled` can be applied and undone in one process, as a search does."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, torch
from trainperf.techniques.allocator import pooled_allocator

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def is_pooled():
    return min(faults() for _ in range(12)) < 20

for _ in range(2):
    undo = pooled_allocator(torch.device("cpu"))
    pooled_allocator(torch.device("cpu"))()
    assert is_pooled()
    blocks = [torch.ones(2**24) for _ in range(3)]
    last = max(blocks, key=torch.Tensor.data_ptr)  # it keeps the heap from shrinking
    del blocks
    undo()
    assert not is_pooled()
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="pooling needs glibc")
def test_the_pool_ends_with_its_last_user_and_leaves_no_holes_to_reuse():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
