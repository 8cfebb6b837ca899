name: convnet
target: trainperf.recipes.convnet:build
model: null  # a torchvision or timm model in place of the small network
width: 32
lr: 3.0e-3
weight_decay: 0.05
