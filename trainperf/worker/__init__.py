"""The processes of a trial: the fork server, the ranks, and what they run."""
