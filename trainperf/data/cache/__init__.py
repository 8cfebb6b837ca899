"""`cache=ram` and `cache=disk`. Start at `open.py`; `store.py` is the file format."""
