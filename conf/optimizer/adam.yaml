# The recipe gives `lr` and `weight_decay`.
_target_: torch.optim.Adam
_partial_: true
betas: [0.9, 0.999]
eps: 1.0e-8
