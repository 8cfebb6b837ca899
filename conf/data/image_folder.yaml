_target_: trainperf.recipes.images.image_folder
name: image_folder
root: null
size: 224
val_fraction: 0.1  # when there is no validation folder
min_area: 0.08  # the smallest training crop, as a share of the image
flip: true
skip_unreadable: false
layout: null  # detected unless given; `classes` takes each folder in root as a class
batch_size: 32
