"""A pytest plugin that skips what an older torch or Lightning cannot do, as under `scripts/test-oldest`."""

import re
from importlib import metadata

import pytest

from trainperf._utils.versions import release
from trainperf.errors import Unsupported

# By a part of a test's id: the library, and the version that the test needs for what the library itself does.
NEEDS = {
    "test_a_checkpoint_within_an_epoch_resumes": ("lightning", (2, 2)),  # it saves a loader's state
    "test_it_goes_back_to_the_scripts_own_fp16": ("lightning", (2, 2)),  # it names MixedPrecision
    "test_fusing_survives[Adagrad-add_layer": ("torch", (2, 9)),  # Adagrad itself fails on a group that is added
    "test_fsdp_syncs_once_in_a_window": ("torch", (2, 8)),
    "test_ops_says_when_it_finds_nothing": ("torch", (2, 8)),
    "test_the_search_finds_the_last_that_fits": ("torch", (2, 8)),
    "same_weights[{'devices': 2, 'strategy': 'fsdp'}]": ("torch", (2, 8)),
    "falls_back_with_one_line[backward": ("torch", (2, 8)),  # before, it is compiled late, and the guard falls back
}


def pytest_runtest_setup(item):
    for part, (library, oldest) in NEEDS.items():
        if part in item.nodeid and release(metadata.version(library)) < oldest:
            pytest.skip(f"needs {library} {oldest[0]}.{oldest[1]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (Unsupported, AssertionError) as refusal:  # a test of a trial asserts its status, with its reason
        if _is_for_want_of_a_library(str(refusal)):
            pytest.skip(str(refusal).partition("\n")[0])
        raise


def _is_for_want_of_a_library(refusal):
    if needed := re.search(r"needs torch ([\d.]+) or later", refusal):
        return release(metadata.version("torch")) < release(needed[1])
    return "needs DALI" in refusal and not any(metadata.distributions(name="nvidia-dali-cuda130"))
