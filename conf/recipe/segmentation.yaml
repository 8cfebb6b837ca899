defaults:
  - optional default_data: masks  # not a file: the main config reads this choice
  - _self_

_target_: trainperf.recipes.instantiate.create_module
_recursive_: false
name: segmentation
target: trainperf.recipes.segmentation:build
metric: val/miou
goal: max
model: resnet18  # the encoder: a timm name, a hub name or a folder
architecture: unet  # or another of segmentation_models_pytorch, such as fpn, deeplabv3plus or segformer
pretrained: false
lr: 1.0e-3
weight_decay: 0.05
optimizer: ${oc.select:optimizer,null}
scheduler: ${oc.select:scheduler,null}
