_target_: trainperf.recipes.images.synthetic
name: synthetic
size: 64  # pixels, or bytes of context for gpt
samples: 1024
classes: 10
batch_size: null  # 32 images, or 16 texts
