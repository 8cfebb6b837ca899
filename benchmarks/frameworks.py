"""The same two jobs under each framework, each tuned and then timed against itself as it was written."""

import pairs
from whole_runs import BUDGET, chosen, results, script

FRAMEWORKS = ("torch", "accelerate", "fabric", "huggingface")


def against_lightning():
    print("\nThe gain under each framework, as a share of the gain under Lightning")
    with results() as kept:
        for job in chosen(("jpegs", "text")):
            lightning = pairs.tune_and_time(job, script(job), kept / job, BUDGET)
            for name in (f"{job}_{framework}" for framework in FRAMEWORKS):
                gain = pairs.tune_and_time(name, script(f"loops/{name}"), kept / name, BUDGET)
                print(f"    {gain / lightning:.0%} of Lightning's", flush=True)
