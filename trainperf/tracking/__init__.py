"""A trial's folder, and the only code that talks to MLflow."""
