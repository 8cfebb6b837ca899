# @package _global_
precision: auto
checkpointing: full
fused_optimizer: true
