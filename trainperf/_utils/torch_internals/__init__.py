"""Every private name of torch that trainperf uses, and each difference between its versions.

A test fails by name when one is gone.
"""

# ruff: noqa: F403
from trainperf._utils.torch_internals.version import TORCH as TORCH  # isort: skip
from trainperf._utils.torch_internals.autograd import *
from trainperf._utils.torch_internals.compiler import *
from trainperf._utils.torch_internals.distributed import *
from trainperf._utils.torch_internals.loaders import *
from trainperf._utils.torch_internals.modules import *
from trainperf._utils.torch_internals.optimizers import *
from trainperf._utils.torch_internals.subclasses import *
from trainperf._utils.torch_internals.tensors import *
