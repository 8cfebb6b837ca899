_target_: trainperf.recipes.images.digits
name: digits
size: 16
batch_size: 64
