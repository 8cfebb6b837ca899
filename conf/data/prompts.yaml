_target_: trainperf.recipes.prompts.PromptData
name: prompts
root: null  # a JSONL, CSV or Parquet file, or a folder of them; by default, numbers to spell
batch_size: 8
prompt_column: prompt
completion_column: completion
val_fraction: 0.1  # when there is no validation file
encoding: null  # by default, UTF-8
