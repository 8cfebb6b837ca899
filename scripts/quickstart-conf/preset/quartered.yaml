# @package _global_
# Each batch of 64 in four pieces: less memory, at a cost in speed.
micro_batch_size: 16
