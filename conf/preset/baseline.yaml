# @package _global_
# PyTorch as it comes.
