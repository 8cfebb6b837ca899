name: custom
target: null  # train.py:build, or package.module:build
args: {}  # +recipe.args.width=64
