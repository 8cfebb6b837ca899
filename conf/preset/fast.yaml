# @package _global_
# What pays off from the first seconds. `auto` lowers the precision only where the hardware has instructions for it.
precision: auto
channels_last: true
fused_optimizer: true
cudnn_benchmark: true
allocator: pooled
