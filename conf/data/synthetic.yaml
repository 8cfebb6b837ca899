name: synthetic
size: 64  # pixels, or bytes of context for gpt
samples: 1024
classes: 10
