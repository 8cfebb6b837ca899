"""`trim_padding`: give each step its batch without the columns that are padding in every row.

`masks.py` finds the padding and proposes cuts, `experiment.py` tests them by replay, and `step.py` makes them.
`techniques/loss_watch.py` says when to test again.
"""
