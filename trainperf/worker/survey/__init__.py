"""A survey runs the project's real loop for a few short epochs, and predicts the time of its whole run."""
