"""What each command does: which trials to run next."""
