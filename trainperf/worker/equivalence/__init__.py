"""The equivalence check: do the settings train as plain Lightning does?

Each comparison is of two short fits, on fresh copies of the project: one under the settings, and a plain one.
"""
