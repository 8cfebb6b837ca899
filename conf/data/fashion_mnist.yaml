_target_: trainperf.recipes.images.fashion_mnist
name: fashion_mnist
root: null  # downloaded unless given
size: 28
batch_size: 128
