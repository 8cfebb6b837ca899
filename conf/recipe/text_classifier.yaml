defaults:
  - optional default_data: text_table  # not a file: the main config reads this choice
  - _self_

_target_: trainperf.recipes.instantiate.create_module
_recursive_: false
name: text_classifier
target: trainperf.recipes.text_classifier:build
model: null  # a hub name or a folder; by default a small BERT, or DistilBERT if pretrained
pretrained: null  # by default, true if a model is named
max_length: 256  # tokens
lr: null  # by default, suited to the model
weight_decay: 0.01
optimizer: ${oc.select:optimizer,null}
scheduler: ${oc.select:scheduler,null}
