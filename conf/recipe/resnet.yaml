name: resnet
target: trainperf.recipes.resnet:build
model: resnet18  # any torchvision or timm model
lr: 1.0e-3
weight_decay: 0.05
