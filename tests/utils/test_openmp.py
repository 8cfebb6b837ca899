import multiprocessing

import torch

from trainperf._utils import openmp


def add_in_parallel():
    assert torch.get_num_threads() == 3 and torch.ones(2**20).add(1).sum() == 2**21


def test_a_forked_process_can_use_all_threads_after_its_parent_has():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for _ in range(3):
            add_in_parallel()
            assert openmp.release_threads()
            child = multiprocessing.get_context("fork").Process(target=add_in_parallel)
            child.start()
            child.join(300)
            child.kill()
            assert child.exitcode == 0
    finally:
        torch.set_num_threads(before)
