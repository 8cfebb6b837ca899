_target_: trainperf.recipes.optimization.WarmupLinear
_partial_: true
warmup: 0.1  # a share of the steps
