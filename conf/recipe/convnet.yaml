_target_: trainperf.recipes.instantiate.create_module
_recursive_: false
name: convnet
target: trainperf.recipes.convnet:build
model: null  # a torchvision or timm model in place of the small network
width: 32
lr: 3.0e-3
weight_decay: 0.05
pretrained: false  # start from the published weights of `model`
freeze_backbone: false  # train only the last layer
label_smoothing: 0.0
mixup: 0.0  # the alpha of its Beta distribution, such as 0.2
ema: 0.0  # the decay of a moving average of the weights, such as 0.999
optimizer: ${oc.select:optimizer,null}
scheduler: ${oc.select:scheduler,null}
