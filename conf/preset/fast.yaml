# @package _global_
# Settings that need no warm-up. `auto` lowers the precision only where the hardware has instructions for it.
precision: auto
channels_last: true
fused_optimizer: true
cudnn_benchmark: true
allocator: pooled
