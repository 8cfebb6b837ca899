_target_: trainperf.recipes.instantiate.create_module
_recursive_: false
name: custom
target: null  # train.py:build, or package.module:build
args: {}  # +recipe.args.width=64
