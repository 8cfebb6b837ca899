_target_: trainperf.recipes.text.text_data
name: text
root: null  # a file or folder; by default, the Python language reference
size: 128  # bytes of context
encoding: null  # by default, UTF-8
val_bytes: null  # the most text that one validation reads; by default 250,000
batch_size: 16
