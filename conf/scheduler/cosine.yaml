_target_: trainperf.recipes.optimization.WarmupCosine
_partial_: true
warmup: 0.1  # a share of the steps
