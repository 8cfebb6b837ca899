"""Run benchmarks by name, each in a process of its own. docs/benchmarks.md has the method and the figures."""

import importlib
import logging
import subprocess
import sys
import warnings

BENCHMARKS = {
    "overhead": "training:overhead",
    "fast": "training:fast",
    "stopwatch": "training:stopwatch",
    "startup": "training:startup",
    "sandbox": "sandbox:costs",
    "memory": "training:memory",
    "meter": "training:meter",
    "accuracy": "training:accuracy",
    "guard-cost": "guard:cost",
    "guard-alarms": "guard:alarms",
    "recipes": "recipe_presets:table",
    "padding": "techniques:padding",
    "recompute": "techniques:recompute",
    "compile-blocks": "techniques:compile_blocks",
    "loader": "loaders:alone",
    "input": "loaders:training",
    "index": "loaders:index",
    "own-table": "user_data:table",
    "own-fashion": "user_data:fashion",
    "own-jpegs": "user_data:jpegs",
    "own-folder": "user_data:folder",
    "own-loader": "user_data:rivals",
    "own-growth": "user_data:growth",
    "own-accuracy": "user_data:accuracy",
    "itself": "trust:itself",
    "slowdown": "trust:slowdown",
    "queues": "trust:queues",
    "diagnose": "trust:diagnoses",
    "many-runs": "trust:many_runs",
    "peer-intervals": "peers:intervals",
    "peer-diagnoses": "peers:diagnoses",
    "headline": "whole_runs:headline",
    "tune-resnet": "whole_runs:resnet",
    "wasted-work": "whole_runs:wasted_work",
    "frameworks": "frameworks:against_lightning",
    "busy": "whole_runs:busy",
    "predictions": "whole_runs:predictions",
    "exhaustive": "trust:exhaustive",
    "gpu": "gpu:rivals",
    "soak": "soak:kills",
    "flat-memory": "flat_memory:varying_lengths",
    "growth": "soak:growth",
}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
if len(names) > 1:
    sys.exit(max([subprocess.call([sys.executable, sys.argv[0], name]) for name in names]))
module, _, function = BENCHMARKS[names[0]].partition(":")
benchmark = getattr(importlib.import_module(module), function)
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
benchmark()
