defaults:
  - optional default_data: prompts  # not a file: the main config reads this choice
  - _self_

_target_: trainperf.recipes.instantiate.create_module
_recursive_: false
name: causal_lm
target: trainperf.recipes.causal_lm:build
metric: val/loss
goal: min
model: null  # a hub name or a folder; by default a small Llama, or DistilGPT2 if pretrained
pretrained: null  # by default, true if a model is named
lora_rank: 0  # 0 trains every weight
lora_alpha: null  # by default, twice the rank
lora_targets: null  # by default, every linear layer but the output
max_length: 512  # tokens of a prompt and its completion together
max_new_tokens: 64  # in a prediction
chat: false  # make each prompt a user's turn in the model's chat template
lr: null  # by default, suited to the model and to LoRA
weight_decay: 0.0
optimizer: ${oc.select:optimizer,null}
scheduler: ${oc.select:scheduler,null}
