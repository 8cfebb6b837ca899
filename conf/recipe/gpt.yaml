defaults:
  - optional default_data: text  # not a file: the main config reads this choice
  - _self_

_target_: trainperf.recipes.instantiate.create_module
_recursive_: false
name: gpt
target: trainperf.recipes.gpt:build
size: tiny  # tiny, small, medium or gpt2
lr: null  # by default, suited to the size
weight_decay: 0.1
optimizer: ${oc.select:optimizer,null}
scheduler: ${oc.select:scheduler,null}
