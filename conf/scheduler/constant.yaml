_target_: trainperf.recipes.optimization.WarmupConstant
_partial_: true
warmup: 0.0  # a share of the steps
