"""One file, or one folder, for each technique. `order.py` applies them.

A technique changes its target in place, and returns the function that undoes the change.
"""
