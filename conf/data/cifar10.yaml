_target_: trainperf.recipes.images.cifar10
name: cifar10
root: null  # downloaded unless given
size: 32
batch_size: 128
