name: vit
target: trainperf.recipes.vit:build
model: null  # a torchvision or timm model in place of the small ViT
width: 192
depth: 6
heads: 3
lr: 1.0e-3
weight_decay: 0.05
