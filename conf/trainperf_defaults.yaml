# The main config, under a name that does not clash with an app's own config.yaml.
defaults:
  - trainperf_keys  # every setting and option at its default; `trainperf run --help` lists them
  - data: ${oc.select:recipe/default_data,digits}
  - recipe: convnet
  - optimizer: null  # the recipe's own: adamw
  - scheduler: null  # the recipe's own: cosine
  - preset: baseline
