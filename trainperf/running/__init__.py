"""Start and supervise trials. The only code that writes to MLflow."""
