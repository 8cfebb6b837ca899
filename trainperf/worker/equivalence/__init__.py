"""The equivalence check: do the settings train as plain Lightning does?

A side is one short fit of a fresh copy of the project. The plain side is the reference for each side under settings.
"""
