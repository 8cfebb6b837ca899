# The recipe gives `lr` and `weight_decay`.
_target_: torch.optim.SGD
_partial_: true
momentum: 0.9
nesterov: false
