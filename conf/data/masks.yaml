_target_: trainperf.recipes.masks.MaskData
name: masks
root: null  # a folder with images and masks; by default, drawings of shapes
size: null  # by default 256, or 64 for the shapes
batch_size: 8
images: null  # the names of the two folders, detected unless given
masks: null
ignore_index: auto  # a value, a colour such as "#e0e0c0", or null; auto ignores a 255 beside class numbers
val_fraction: 0.1  # when there is no validation folder
min_area: 0.5  # the smallest training crop, as a share of the image
flip: true
skip_unreadable: false
