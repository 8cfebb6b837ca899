# @package _global_
# PyTorch's defaults.
