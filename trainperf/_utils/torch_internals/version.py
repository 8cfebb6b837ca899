"""The version of torch. It is imported first, so that one that is too old fails here, by name."""

import torch

from trainperf._utils import versions

versions.require("torch", torch.__version__)
TORCH = versions.release(torch.__version__)
