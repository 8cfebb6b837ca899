name: text
root: null  # a file or folder; by default, the Python language reference
size: 128  # bytes of context
encoding: null  # detected unless given
val_bytes: null  # the most text in a validation; by default 250,000
