"""`trim_padding`: run a model on groups of samples of like length, each cut to its own tokens.

    wrapper.py      wraps the modules that are given sequences, and reports to the ledger
    module.py       decides what becomes of each call of one module
    obstacles.py    says why a call must stay whole
    masks.py        finds a call's padding
    groups.py       chooses the groups, by an estimate of their cost
    calls.py        runs a call group by group, and joins the outputs
    experiment.py   checks that the module ignores its padding, and treats each sample apart
    lazy.py         the joined outputs, whose padded positions are computed only if something reads them
    deferred.py     keeps the weights, operands and modes for that
    packed.py       their real tokens
    operators.py    the operations that need no more than those

So the module is checked by experiment, and all that follows it, such as the loss, is exact by construction.
"""
