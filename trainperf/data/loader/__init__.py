"""Apply the settings to a user's own DataLoader. Start reading at `prepare.py`."""
