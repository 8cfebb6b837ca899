_target_: trainperf.recipes.text_table.TextTableData
name: text_table
root: null  # a CSV, JSONL or Parquet file, or a folder of them; by default, generated reviews
batch_size: 32
text_column: text
label_column: label
val_fraction: 0.1  # when there is no validation file
encoding: null  # by default, UTF-8
